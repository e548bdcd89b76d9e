package localize

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// Reasons for waiting that are no failure.
const (
	reasonFetching           fault.Reason = v1alpha1.ReasonFetching
	reasonEnvironmentChanged fault.Reason = "EnvironmentChanged"
)

const (
	// checkInterval is how long the store is waited for before the broker is asked whether the pod still exists.
	// kubelet does not cancel its call when a pod is deleted.
	checkInterval = 2 * time.Second
	// A try that failed is repeated after a quarter of the time waited so far, within these bounds.
	minPause, maxPause = 200 * time.Millisecond, 5 * time.Second
)

// quietFor is how long a failure that often passes is kept out of the pod's events.
var quietFor = map[fault.Reason]time.Duration{
	fault.Internal:      10 * time.Second, // The controller may be restarting.
	fault.NoSpace:       5 * time.Second,  // A pod that has just ended keeps its entries until kubelet unmounts them.
	fault.QuotaExceeded: 5 * time.Second,
}

// wait is one volume on its way to being mounted. It outlasts kubelet's calls.
type wait struct {
	*Localizer
	Volume

	// Localizer.mu guards the first group. The rest belongs to the call that has set busy.
	busy     bool
	shown    Waiting
	lastCall time.Time

	began      time.Time
	assignment *brokerapi.Assignment
	// notBefore is when the assignment's delay ends.
	notBefore time.Time
	// failure is why the assignment could not be served. The broker hears it with each try, and may move the job.
	failure *brokerapi.Failure
	// reported is the last failure that kubelet was given, and failingSince when each reason began.
	reported     string
	failingSince map[fault.Reason]time.Time
}

func (w *wait) run(ctx context.Context) error {
	for last := error(nil); ; {
		err := w.try(ctx)
		if err != nil && ctx.Err() != nil {
			return cmp.Or(last, err)
		}
		w.mu.Lock()
		w.shown = Waiting{Namespace: w.Claim.Namespace, Reason: fault.ReasonOf(err).Public(), Since: w.began}
		w.mu.Unlock()
		pause, report := w.afterTry(err)
		if report || clock.Sleep(ctx, pause) != nil {
			return err
		}
		last = err
	}
}

// afterTry says whether to return a try's outcome to kubelet and, if not, how long to pause before the next try.
func (w *wait) afterTry(err error) (pause time.Duration, report bool) {
	reason := fault.ReasonOf(err).Public()
	pause = min(max(time.Since(w.began)/4, minPause), maxPause)
	switch reason {
	case "", brokerapi.ClaimEnded:
		return 0, true
	case reasonFetching, brokerapi.Pending, brokerapi.Superseded:
		delete(w.failingSince, fault.Internal)
		return 0, false
	case reasonEnvironmentChanged:
		pause = min(pause, time.Until(w.notBefore))
	}
	if w.failingSince[reason].IsZero() {
		w.failingSince[reason] = time.Now()
	}
	if time.Since(w.failingSince[reason]) < quietFor[reason] {
		return minPause, false
	}
	// Figures in a message change from try to try, so only another reason or another assignment is worth a new event.
	failure := string(reason)
	if w.assignment != nil {
		failure += w.assignment.Serial
	}
	report, w.reported = failure != w.reported, failure
	return pause, report
}

// try gets as far as it can within about one checkInterval.
func (w *wait) try(ctx context.Context) error {
	if w.assignment == nil {
		if done, err := w.remount(ctx); done {
			return err
		}
	}
	if err := w.askBroker(ctx); err != nil {
		return err
	}
	err := w.serve(ctx)
	switch reason := fault.ReasonOf(err).Public(); reason {
	case "", reasonFetching, reasonEnvironmentChanged:
		w.failure = nil
	case brokerapi.Superseded:
		w.assignment, w.failure = nil, nil
	case fault.Internal, brokerapi.Pending, brokerapi.ClaimEnded: // These say nothing about the items.
	default:
		first := w.failure == nil
		w.failure = &brokerapi.Failure{Serial: w.assignment.Serial, Reason: reason}
		if first { // The broker may move the job to bytes that can be had, and then the pod need not hear of this.
			return w.try(ctx)
		}
		return explain(err, w.assignment)
	}
	return err
}

// explain adds to an item's failure what it means for the pod's own job.
func explain(err error, assignment *brokerapi.Assignment) error {
	failed, ofItem := errors.AsType[*store.EntryError](err)
	if ofItem && assignment.Committed && fault.ReasonOf(err) == fault.ChecksumMismatch {
		// The digest once matched, and editing it would not change a pinned job.
		err = fmt.Errorf("%s: %w", failed.Item.Name, source.Changed("its bytes no longer have the pinned digest"))
	}
	if fault.Is(err, fault.MovesJob) && assignment.Remedy != "" {
		return fmt.Errorf("%w. %s", err, assignment.Remedy)
	}
	return err
}

// askBroker gets an assignment, or makes sure that the pod still wants the one that we have.
// Once there is an assignment, a controller that is down holds nothing up.
func (w *wait) askBroker(ctx context.Context) (err error) {
	if w.assignment != nil && w.failure == nil {
		err = w.Broker.Wanted(ctx, w.Claim)
	} else {
		var assignment brokerapi.Assignment
		assignment, err = w.Broker.Assign(ctx, brokerapi.AssignmentRequest{
			Claim: w.Claim, Failure: w.failure, Waited: time.Since(w.began), HubCache: true,
		})
		if err == nil {
			if w.assignment == nil || w.assignment.Serial != assignment.Serial {
				w.failure = nil
			}
			w.assignment, w.notBefore = &assignment, time.Now().Add(assignment.Delay)
			w.Store.SetQuota(w.Claim.Namespace, assignment.Quota)
		}
	}
	switch reason := fault.ReasonOf(err); {
	case reason == brokerapi.ClaimEnded:
		return errors.Join(err, w.Store.Release(w.ID))
	case reason == fault.NotShared:
		w.assignment, w.failure = nil, nil
		return errors.Join(err, w.Store.Release(w.ID))
	case reason == fault.ControllerUnavailable && w.assignment != nil:
		return nil
	}
	return err
}

func (w *wait) serve(ctx context.Context) error {
	revision := w.assignment.Revision
	if w.assignment.UserNamespace && !w.IDMappableFUSE {
		if i := slices.IndexFunc(revision.Items, func(item content.Item) bool { return item.OnDemand }); i >= 0 {
			return fault.New(fault.InvalidSpec, "item %q: before Linux 6.12, a pod with hostUsers: false cannot have fetchPolicy OnDemand; "+
				"use Eager, or run the pod on a newer node", revision.Items[i].Name)
		}
		revision.Items = notStreamed(revision.Items)
	}
	lease, err := w.acquire(ctx, store.Hold{
		ID: w.ID, Job: w.assignment.Job, Anchor: w.anchor(), Revision: revision, Claim: w.Claim, Alongside: w.assignment.Alongside,
	})
	if err != nil {
		return err
	}
	if left := time.Until(w.notBefore); left > 0 {
		return fault.New(reasonEnvironmentChanged, "the JobCache's items were renamed after this pod was created; "+
			"it starts in %s, once kubelet has its corrected environment", left.Round(time.Second))
	}
	if w.assignment.MustCommit {
		if err := w.refuseCachedPages(lease); err != nil {
			return err
		}
		request := brokerapi.CommitPinRequest{Claim: w.Claim, Serial: w.assignment.Serial, Digests: map[content.Key]string{}}
		for i, item := range revision.Items {
			request.Digests[item.Key] = lease.Entries[i].Digest
		}
		if err := w.Broker.CommitPin(ctx, request); err != nil {
			return err
		}
	}
	if !hasSummary(lease) {
		if err := writeHubCache(lease.ViewDir, revision.Items); err != nil {
			return err
		}
	}
	if err := writeSummary(revision, lease); err != nil {
		return err
	}
	if err := w.attach(revision, lease); err != nil {
		return err
	}
	w.count(lease)
	return nil
}

// remount serves a volume that was published before, as after a reboot, and needs no network for that.
// If done is false, the volume is to be published anew.
func (w *wait) remount(ctx context.Context) (done bool, err error) {
	hold, held := w.Store.Held(w.ID)
	if !held {
		return false, nil
	}
	lease, err := w.acquire(ctx, hold)
	if fault.ReasonOf(err) == reasonFetching { // The entries may also just be being verified.
		return true, err
	}
	if err != nil || !hasSummary(lease) {
		return false, nil //nolint:nilerr // Publishing anew meets the same error, and tells the broker of it.
	}
	return true, w.attach(hold.Revision, lease)
}

func (w *wait) acquire(ctx context.Context, hold store.Hold) (*store.Lease, error) {
	ctx, cancel := context.WithTimeout(ctx, checkInterval)
	defer cancel()
	if slices.ContainsFunc(hold.Revision.Items, func(item content.Item) bool { return item.Streaming }) && !w.OnDemand.CanStream() {
		hold.Revision.Items = notStreamed(hold.Revision.Items)
	}
	lease, err := w.Store.Acquire(ctx, hold, w.Fill(w.Claim))
	if _, failed := errors.AsType[*store.EntryError](err); err != nil && !failed && ctx.Err() != nil {
		return nil, fault.New(reasonFetching, "%s; the pod starts when that is done", w.progress(hold.Revision))
	}
	return lease, err
}

// notStreamed returns a copy of items in which Streaming ones act as Eager.
func notStreamed(items []content.Item) []content.Item {
	items = slices.Clone(items)
	for i := range items {
		items[i].Streaming = false
	}
	return items
}

func (w *wait) progress(revision content.Revision) string {
	for _, item := range revision.Items {
		if snapshot, ok := w.Store.Snapshot(item.Key); ok && snapshot.State == store.Fetching {
			progress := fmt.Sprintf("item %q is being fetched: %s", item.Name, humanize.IBytes(uint64(snapshot.FetchedBytes)))
			if item.Size >= 0 {
				progress += " of " + humanize.IBytes(uint64(item.Size))
			}
			return progress
		}
	}
	return "the items are being made ready"
}

func (w *wait) count(lease *store.Lease) {
	var hit, missed int64
	allHit := true
	for i, entry := range lease.Entries {
		if w.assignment.Revision.Items[i].OnDemand { // counted as it is read
			continue
		}
		if entry.Hit {
			hit += entry.Size
		} else {
			missed, allHit = missed+entry.Size, false
		}
	}
	w.Metrics.Published(hit, missed, allHit, time.Since(w.began))
}
