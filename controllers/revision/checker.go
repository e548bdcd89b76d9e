package revision

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/itemspec"
)

const (
	// checkInterval is the shortest time between the starts of two checks of one JobCache.
	checkInterval = time.Second
	// maxReuse is the oldest check that a waiting pod reuses.
	maxReuse = 2 * time.Minute
)

// Outcome is the result of one check.
type Outcome struct {
	// JobCache is the object as the check read it.
	JobCache *v1alpha1.JobCache
	Started  time.Time
	// Record is the revision that new jobs get. It is nil if Err is set.
	Record *Record
	Err    error
	// Unchecked is set if some sources were unreachable, so that their items kept the version of the last revision.
	Unchecked error
	// Stale is like Unchecked, but covers only the items whose bytes may have changed since then.
	Stale error
	// LastSeen has, by item name, when each version that this check could not confirm was last seen. If an unreachable
	// source failed the check, it describes the revision in the status.
	LastSeen map[string]time.Time
}

// Checker checks JobCaches against their sources. It runs one check at a time for each JobCache, and all callers that
// were waiting when a check began share its outcome.
type Checker struct {
	// Lifetime is the context of all checks, which outlive their callers' contexts.
	Lifetime context.Context
	Resolver *Resolver
	Store    *Store
	Access   *Access
	// Report is called with each outcome that says something about the sources, before that JobCache's next check.
	Report func(context.Context, Outcome)

	retryAfters retryAfters

	mu sync.Mutex
	// next has a key for each JobCache whose worker is running. The value is the check that is queued, or nil.
	next map[client.ObjectKey]*check
}

type check struct {
	done    chan struct{}
	outcome Outcome
}

// Current returns the outcome for a new job. It reuses a check within the JobCache's maxAge, and otherwise calls
// Recent.
func (c *Checker) Current(ctx context.Context, key client.ObjectKey, waited time.Duration) Outcome {
	// The informer cache may have missed an edit, so it only decides whether to read from the API server.
	var jc v1alpha1.JobCache
	if c.Resolver.Client.Find(ctx, key, &jc) == nil && jc.Spec.MaxAge != nil && jc.Spec.MaxAge.Duration > 0 {
		jc = v1alpha1.JobCache{}
		if c.Resolver.Client.Live.Get(ctx, key, &jc) == nil && withinMaxAge(&jc) &&
			c.Store.wasCheckedForWebPages(ctx, key, jc.Status.Revision) {
			if record, err := c.Store.Load(ctx, key, jc.Status.Revision); err == nil {
				return Outcome{Record: record}
			}
		}
	}
	return c.Recent(ctx, key, waited)
}

// Recent is like Check, for a pod that keeps retrying. The longer the pod has waited, the older a check it reuses,
// provided that the spec has not changed since.
func (c *Checker) Recent(ctx context.Context, key client.ObjectKey, waited time.Duration) Outcome {
	var jc v1alpha1.JobCache
	if c.Resolver.Client.Get(ctx, key, &jc) != nil || jc.Status.ObservedGeneration != jc.Generation ||
		jc.Status.LastCheckTime == nil || time.Since(jc.Status.LastCheckTime.Time) > min(waited/8, maxReuse) {
		return c.Check(ctx, key)
	}
	resolved := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionResolved)
	unchecked := slices.ContainsFunc(jc.Status.Items, func(item v1alpha1.ItemStatus) bool {
		return item.LastSeenTime != nil
	})
	switch {
	case resolved == nil || fault.Reason(resolved.Reason).Is(fault.MissingObject):
		// Check again, which contacts no source while the object is missing.
	case !Resolved(&jc):
		return Outcome{Err: fault.New(fault.Reason(resolved.Reason), "%s", resolved.Message)}
	case !unchecked: // If an item was unchecked, a new pin needs the reason, which the status does not have.
		if record, err := c.Store.Load(ctx, key, jc.Status.Revision); err == nil {
			return Outcome{Record: record}
		}
	}
	return c.Check(ctx, key)
}

// withinMaxAge reports whether every item's version was seen at its source within the JobCache's maxAge.
func withinMaxAge(jc *v1alpha1.JobCache) bool {
	if !Resolved(jc) || jc.Spec.MaxAge == nil {
		return false
	}
	return !slices.ContainsFunc(jc.Status.Items, func(item v1alpha1.ItemStatus) bool {
		return time.Since(lastSeen(jc, item.Name)) > jc.Spec.MaxAge.Duration
	})
}

// Resolved reports whether the status has a revision of the current spec.
func Resolved(jc *v1alpha1.JobCache) bool {
	return jc.Status.ObservedGeneration == jc.Generation &&
		meta.IsStatusConditionTrue(jc.Status.Conditions, v1alpha1.ConditionResolved)
}

// Check returns the outcome of a check that begins after this call does.
func (c *Checker) Check(ctx context.Context, key client.ObjectKey) Outcome {
	next := c.enqueue(key)
	select {
	case <-ctx.Done():
		return Outcome{Err: ctx.Err()}
	case <-next.done:
		return next.outcome
	}
}

// Start asks for a check without waiting for it.
func (c *Checker) Start(key client.ObjectKey) { c.enqueue(key) }

// Busy reports whether a check is waiting or under way, or has only just ended.
func (c *Checker) Busy(key client.ObjectKey) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, working := c.next[key]
	return working
}

func (c *Checker) enqueue(key client.ObjectKey) *check {
	c.mu.Lock()
	defer c.mu.Unlock()
	next, working := c.next[key]
	if next == nil {
		if c.next == nil {
			c.next = map[client.ObjectKey]*check{}
		}
		next = &check{done: make(chan struct{})}
		c.next[key] = next
	}
	if !working {
		go c.work(key)
	}
	return next
}

// dequeue returns the queued check. If there is none it returns nil, and the worker must exit.
func (c *Checker) dequeue(key client.ObjectKey) *check {
	c.mu.Lock()
	defer c.mu.Unlock()
	next := c.next[key]
	if next == nil {
		delete(c.next, key)
	} else {
		c.next[key] = nil
	}
	return next
}

func (c *Checker) work(key client.ObjectKey) {
	for next := c.dequeue(key); next != nil; next = c.dequeue(key) {
		outcome := c.run(c.Lifetime, key)
		next.outcome = outcome
		close(next.done)
		switch {
		case c.Lifetime.Err() != nil:
		case fault.ReasonOf(outcome.Err) == fault.Internal:
			log.FromContext(c.Lifetime).Error(outcome.Err, "Could not check a JobCache",
				"namespace", key.Namespace, "jobCache", key.Name)
		case outcome.JobCache != nil:
			c.Report(c.Lifetime, outcome)
		}
		time.Sleep(time.Until(outcome.Started.Add(checkInterval)))
	}
}

func (c *Checker) run(ctx context.Context, key client.ObjectKey) Outcome {
	started := time.Now()
	jc := &v1alpha1.JobCache{}
	if err := c.Resolver.Client.Live.Get(ctx, key, jc); apierrors.IsNotFound(err) {
		return Outcome{Started: started, Err: Missing(key)}
	} else if err != nil {
		return Outcome{Started: started, Err: err}
	}
	outcome := Outcome{JobCache: jc, Started: started}
	found, err := c.Resolver.resolve(ctx, jc, c.previousItems(ctx, jc), c.hook(jc, started))
	if err != nil {
		outcome.Err = err
		return outcome
	}
	if errors.Is(errors.Join(found.failures...), errEdited) {
		return c.run(ctx, key)
	}
	var last *Record
	outcome.Err = itemspec.WorstFailure(found.failures)
	if itemspec.Unreachable(outcome.Err) {
		last = c.fallBack(ctx, found, &outcome)
	}
	if outcome.Err == nil {
		outcome.Err = c.save(ctx, found, last)
	}
	if outcome.Err == nil {
		outcome.Record = found.record
	}
	return outcome
}

// hook makes a check honour Retry-After, and watch for silent servers.
func (c *Checker) hook(jc *v1alpha1.JobCache, started time.Time) askHook {
	watch := &silenceWatch{checker: c, jobCache: jc, started: started}
	return func(ctx context.Context, request *Request, secrets string, ask func(context.Context) error) error {
		// Other credentials may have another rate limit.
		key := content.KeyOf(jc.Namespace, request.location.URI, request.location.credentialsName(), secrets)
		return c.retryAfters.run(key, func() error { return watch.run(ctx, request, secrets, ask) })
	}
}

// save stores a record with its listings. last is the revision that some of its items were taken from, or nil.
func (c *Checker) save(ctx context.Context, found checkResult, last *Record) error {
	object, err := c.Store.save(ctx, found.record, found.secrets)
	if err != nil {
		return err
	}
	if last != nil && last.ID != found.record.ID {
		if err := c.copyListings(ctx, found, last, object); err != nil {
			return err
		}
	}
	return c.Access.storeListings(ctx, object, found.listings)
}

// Missing is the error for a JobCache that does not exist.
func Missing(key client.ObjectKey) error {
	return fault.New(fault.NotFound, "there is no JobCache %q in namespace %q; create it, or correct the name",
		key.Name, key.Namespace)
}
