package revision

import (
	"context"
	"reflect"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/itemspec"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// StaleLimit returns the JobCache's staleIfError, or else the chart's default.
func (r *Resolver) StaleLimit(jc *v1alpha1.JobCache) time.Duration {
	return ptr.Deref(jc.Spec.StaleIfError, metav1.Duration{Duration: r.StaleIfError}).Duration
}

// fallBack gives each unreachable item its last known version, where that is allowed, and updates the outcome. It
// returns the last revision, or nil if there is none that was resolved with the current Secrets.
func (c *Checker) fallBack(ctx context.Context, found checkResult, outcome *Outcome) *Record {
	jc := outcome.JobCache
	last, err := c.lastFoundWith(ctx, jc, found.secrets)
	if err != nil {
		// An internal error is not written to the status, so the revision stays there for the next check.
		outcome.Err = err
	}
	if last == nil {
		return nil
	}
	var failures, unchecked, stale []error
	outcome.LastSeen = map[string]time.Time{}
	for i, failure := range found.failures {
		if failure == nil {
			continue
		}
		request := &found.requests[i]
		at, isStale := c.lastVersion(jc, last, request, outcome.Started)
		if at < 0 {
			failures = append(failures, failure)
			continue
		}
		if isStale {
			stale = append(stale, failure)
		}
		found.record.Items[i] = last.Items[at]
		outcome.LastSeen[request.Name] = lastSeen(jc, request.Name)
		unchecked = append(unchecked, failure)
	}
	outcome.Err = itemspec.WorstFailure(failures)
	outcome.Unchecked = itemspec.WorstFailure(unchecked)
	outcome.Stale = itemspec.WorstFailure(stale)
	if outcome.Err != nil {
		// The status keeps the last revision, so it must say which of its versions this check did not see.
		for _, item := range last.Items {
			i := slices.IndexFunc(found.record.Items, func(now Item) bool {
				return now.Name == item.Name && now.Key == item.Key
			})
			if i < 0 {
				outcome.LastSeen[item.Name] = lastSeen(jc, item.Name)
			}
		}
	}
	return last
}

// lastFoundWith returns the status's revision if it was found with exactly these Secrets, and else nil.
func (c *Checker) lastFoundWith(ctx context.Context, jc *v1alpha1.JobCache, secrets string) (*Record, error) {
	if jc.Status.Revision == "" {
		return nil, nil
	}
	last, err := c.Store.foundWith(ctx, client.ObjectKeyFromObject(jc), jc.Status.Revision, secrets)
	if last == nil {
		return nil, err
	}
	return c.Resolver.withURIs(ctx, last)
}

// lastVersion returns the index of the item in last that may be used while the request's source is unreachable, or -1.
// stale is true if only staleIfError allows that.
func (c *Checker) lastVersion(
	jc *v1alpha1.JobCache, last *Record, request *Request, now time.Time,
) (at int, stale bool) {
	limit := c.Resolver.StaleLimit(jc)
	maxAge := ptr.Deref(jc.Spec.MaxAge, metav1.Duration{}).Duration
	at = slices.IndexFunc(last.Items, request.matches)
	age := now.Sub(lastSeen(jc, request.Name))
	switch {
	case at >= 0 && (request.immutable() || age <= maxAge):
		return at, false
	case at >= 0 && limit > 0 && age <= maxAge+limit:
		return at, true
	}
	return -1, false
}

// matches reports whether an earlier item was made from a request like this one.
func (r *Request) matches(item Item) bool {
	return item.Name == r.Name && reflect.DeepEqual(item.Location, r.location) && item.SHA256 == r.SHA256 &&
		(item.Kind == content.Archive) == r.Archive && item.StripComponents == r.StripComponents &&
		item.OnDemand == r.OnDemand && (len(item.Classpath) > 0) == r.OnClasspath &&
		(r.Streaming || !item.Streaming) && item.MountPath == r.MountPath && item.Hub.Repository == r.Hub.Repository &&
		(r.Digest == "" || item.Blob != nil && item.Blob.Digest == r.Digest)
}

// immutable reports whether the spec alone decides the item's bytes.
func (r *Request) immutable() bool { return r.Checksummed() || schemes.Immutable(r.URI) }

// lastSeen returns when an item's version in the status was last seen at its source, or zero if the status has none.
func lastSeen(jc *v1alpha1.JobCache, name string) time.Time {
	for _, item := range jc.Status.Items {
		if item.Name == name {
			return ptr.Deref(item.LastSeenTime, ptr.Deref(jc.Status.LastCheckTime, metav1.Time{})).Time
		}
	}
	return time.Time{}
}

// copyListings gives a new revision its own copy of the stored listing of each directory that it took from the last.
func (c *Checker) copyListings(
	ctx context.Context, found checkResult, last *Record, owner *appsv1.ControllerRevision,
) error {
	api := c.Resolver.Client
	for i, item := range found.record.Items {
		if found.failures[i] == nil || item.Directory == nil {
			continue
		}
		var stored appsv1.ControllerRevision
		name := listingName(ObjectName(last.Owner(), last.ID), item.Directory.Digest)
		err := api.Live.Get(ctx, api.Own(name), &stored)
		if apierrors.IsNotFound(err) { // The listing was too large to store.
			continue
		} else if err != nil {
			return err
		}
		stored.ObjectMeta = metav1.ObjectMeta{
			Namespace: owner.Namespace, Name: listingName(owner.Name, item.Directory.Digest), Labels: stored.Labels,
			OwnerReferences: ownedBy(owner),
		}
		if err := api.Create(ctx, &stored); client.IgnoreAlreadyExists(err) != nil {
			return err
		}
	}
	return nil
}
