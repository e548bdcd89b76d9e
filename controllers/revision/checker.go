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
)

const (
	// checkInterval is the least time between the starts of two checks of one JobCache.
	checkInterval = time.Second
	// maxReuse is the longest that a waiting pod goes without a new check.
	maxReuse = 2 * time.Minute
)

// Outcome is the result of one check.
type Outcome struct {
	// JobCache is as the check read it.
	JobCache *v1alpha1.JobCache
	Started  time.Time
	// Record is what new jobs get. It is nil if Err is set.
	Record *Record
	Err    error
	// Unchecked says why some items of Record have their last version: their sources were unreachable.
	Unchecked error
	// Stale is the same for only those items whose bytes may have changed since.
	Stale error
	// LastSeen has, by item name, the time of each version that this check did not see.
	// After an unreachable source has failed the check, it speaks of the status's revision.
	LastSeen map[string]time.Time
}

// Checker runs one check of a JobCache at a time, shared by all who were waiting when it began.
type Checker struct {
	// Lifetime ends the checks that are under way.
	Lifetime context.Context
	Resolver *Resolver
	Store    *Store
	Access   *Access
	// Report is told each outcome that says something of the sources, before the JobCache's next check.
	Report func(context.Context, Outcome)

	retryAfters retryAfters

	mu sync.Mutex
	// next has a key while that JobCache's worker runs. The value is the check that has not begun yet, or nil.
	next map[client.ObjectKey]*check
}

type check struct {
	done    chan struct{}
	outcome Outcome
}

// Current returns the outcome for a new job: that of a check within the JobCache's maxAge, or else Recent's.
func (c *Checker) Current(ctx context.Context, key client.ObjectKey, waited time.Duration) Outcome {
	// The cache only says whether a live read is worth making, for it may not have seen an edit.
	var jc v1alpha1.JobCache
	if c.Resolver.Client.Find(ctx, key, &jc) == nil && jc.Spec.MaxAge != nil && jc.Spec.MaxAge.Duration > 0 {
		jc = v1alpha1.JobCache{}
		if c.Resolver.Client.Live.Get(ctx, key, &jc) == nil && fresh(&jc) && c.Store.hasNoPages(ctx, key, jc.Status.Revision) {
			if record, err := c.Store.Load(ctx, key, jc.Status.Revision); err == nil {
				return Outcome{Record: record}
			}
		}
	}
	return c.Recent(ctx, key, waited)
}

// Recent is Check for a pod that asks again and again. The longer it has waited, the older a check of the present spec will do.
func (c *Checker) Recent(ctx context.Context, key client.ObjectKey, waited time.Duration) Outcome {
	var jc v1alpha1.JobCache
	if c.Resolver.Client.Get(ctx, key, &jc) != nil || jc.Status.ObservedGeneration != jc.Generation ||
		jc.Status.LastCheckTime == nil || time.Since(jc.Status.LastCheckTime.Time) > min(waited/8, maxReuse) {
		return c.Check(ctx, key)
	}
	resolved := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionResolved)
	unchecked := slices.ContainsFunc(jc.Status.Items, func(item v1alpha1.ItemStatus) bool { return item.LastSeenTime != nil })
	switch {
	case resolved == nil || resolved.Reason == string(fault.SecretNotFound): // Asking again costs no source anything.
	case !Resolved(&jc):
		return Outcome{Err: fault.New(fault.Reason(resolved.Reason), "%s", resolved.Message)}
	case !unchecked: // The status does not say why an item was not checked, and a new pin needs that.
		if record, err := c.Store.Load(ctx, key, jc.Status.Revision); err == nil {
			return Outcome{Record: record}
		}
	}
	return c.Check(ctx, key)
}

func fresh(jc *v1alpha1.JobCache) bool {
	return Resolved(jc) && jc.Spec.MaxAge != nil && !slices.ContainsFunc(jc.Status.Items, func(item v1alpha1.ItemStatus) bool {
		return time.Since(lastSeen(jc, item.Name)) > jc.Spec.MaxAge.Duration
	})
}

// Resolved reports whether the status has a revision of the spec as it is now.
func Resolved(jc *v1alpha1.JobCache) bool {
	return jc.Status.ObservedGeneration == jc.Generation && meta.IsStatusConditionTrue(jc.Status.Conditions, v1alpha1.ConditionResolved)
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

// take returns the waiting check. If there is none, the worker is done.
func (c *Checker) take(key client.ObjectKey) *check {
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
	for next := c.take(key); next != nil; next = c.take(key) {
		outcome := c.run(c.Lifetime, key)
		next.outcome = outcome
		close(next.done)
		switch {
		case c.Lifetime.Err() != nil:
		case fault.ReasonOf(outcome.Err) == fault.Internal:
			log.FromContext(c.Lifetime).Error(outcome.Err, "Could not check a JobCache", "jobCache", key)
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
	if outcome.Err = worst(found.failures); unreachable(outcome.Err) {
		last = c.fallBack(ctx, found, &outcome)
	}
	if outcome.Err == nil {
		outcome.Err = c.keep(ctx, found, last)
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
		key := content.KeyOf(jc.Namespace, request.location.URI, request.location.Secret, secrets)
		return c.retryAfters.run(key, func() error { return watch.run(ctx, request, secrets, ask) })
	}
}

// keep stores a record with its listings. last is the revision that some of its items were taken from, or nil.
func (c *Checker) keep(ctx context.Context, found finding, last *Record) error {
	object, err := c.Store.save(ctx, found.record, found.secrets)
	if err != nil {
		return err
	}
	if last != nil && last.ID != found.record.ID {
		if err := c.copyListings(ctx, found, last, object); err != nil {
			return err
		}
	}
	return c.Access.remember(ctx, object, found.listings)
}

// Missing is the error for a JobCache that does not exist.
func Missing(key client.ObjectKey) error {
	return fault.New(fault.NotFound, "there is no JobCache %q in namespace %q; create it, or correct the name", key.Name, key.Namespace)
}
