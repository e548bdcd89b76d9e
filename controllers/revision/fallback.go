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
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// StaleLimit is the JobCache's staleIfError, or else the chart's.
func (r *Resolver) StaleLimit(jc *v1alpha1.JobCache) time.Duration {
	return ptr.Deref(jc.Spec.StaleIfError, metav1.Duration{Duration: r.StaleIfError}).Duration
}

// fallBack gives each unreachable item of found its last version, where that is allowed, and updates the outcome.
// It returns the last revision, or nil if there is none that was found with the present Secrets.
func (c *Checker) fallBack(ctx context.Context, found finding, outcome *Outcome) *Record {
	jc := outcome.JobCache
	last, err := c.lastFoundWith(ctx, jc, found.secrets)
	if err != nil { // This is not reported, so the status keeps the revision for the next check.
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
		found.record.Items[i], outcome.LastSeen[request.Name] = last.Items[at], lastSeen(jc, request.Name)
		unchecked = append(unchecked, failure)
	}
	outcome.Err, outcome.Unchecked, outcome.Stale = worst(failures), worst(unchecked), worst(stale)
	if outcome.Err != nil { // The status keeps the last revision, so it must say which of its versions were not seen now.
		for _, item := range last.Items {
			i := slices.IndexFunc(found.record.Items, func(now Item) bool { return now.Name == item.Name && now.Key == item.Key })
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

// lastVersion returns the index of the item of last that may serve while request's source is unreachable, or -1.
// It is stale if only staleIfError allows it.
func (c *Checker) lastVersion(jc *v1alpha1.JobCache, last *Record, request *Request, now time.Time) (at int, stale bool) {
	limit := c.Resolver.StaleLimit(jc)
	maxAge := ptr.Deref(jc.Spec.MaxAge, metav1.Duration{}).Duration
	at, age := slices.IndexFunc(last.Items, request.asksFor), now.Sub(lastSeen(jc, request.Name))
	switch {
	case at >= 0 && (request.immutable() || age <= maxAge):
		return at, false
	case at >= 0 && limit > 0 && age <= maxAge+limit:
		return at, true
	}
	return -1, false
}

// asksFor reports whether an earlier item was made from a request like this one.
func (r *Request) asksFor(item Item) bool {
	return item.Name == r.Name && reflect.DeepEqual(item.Location, r.location) && item.SHA256 == r.sha256 &&
		(item.Kind == content.Archive) == r.Archive && item.StripComponents == r.stripComponents &&
		item.OnDemand == r.onDemand && (len(item.Classpath) > 0) == r.classpath &&
		(r.digest == "" || item.Blob != nil && item.Blob.Digest == r.digest)
}

// immutable reports whether the spec alone decides the item's bytes.
func (r *Request) immutable() bool { return r.checksummed() || schemes.Immutable(r.uri) }

// lastSeen returns when the source last showed the version that the status has of an item. It is zero if there is none.
func lastSeen(jc *v1alpha1.JobCache, name string) time.Time {
	for _, item := range jc.Status.Items {
		if item.Name == name {
			return ptr.Deref(item.LastSeenTime, ptr.Deref(jc.Status.LastCheckTime, metav1.Time{})).Time
		}
	}
	return time.Time{}
}

// copyListings stores, beside a new revision, the stored listings of the directories that it took from the last one.
func (c *Checker) copyListings(ctx context.Context, found finding, last *Record, owner *appsv1.ControllerRevision) error {
	api := c.Resolver.Client
	for i, item := range found.record.Items {
		if found.failures[i] == nil || item.Directory == nil {
			continue
		}
		var stored appsv1.ControllerRevision
		err := api.Live.Get(ctx, api.Own(listingName(ObjectName(last.Owner(), last.ID), item.Directory.Digest)), &stored)
		if apierrors.IsNotFound(err) { // it is too large to be stored
			continue
		} else if err != nil {
			return err
		}
		stored.ObjectMeta = metav1.ObjectMeta{
			Namespace: owner.Namespace, Name: listingName(owner.Name, item.Directory.Digest), Labels: stored.Labels,
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "ControllerRevision", Name: owner.Name, UID: owner.UID}},
		}
		if err := api.Create(ctx, &stored); client.IgnoreAlreadyExists(err) != nil {
			return err
		}
	}
	return nil
}
