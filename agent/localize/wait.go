package localize

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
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
	// slice is how long the store is waited for before asking whether the pod still is. kubelet does not cancel the call when it is deleted.
	slice = 2 * time.Second
	// A try that failed is repeated after a quarter of the time waited so far, within these bounds.
	minPause = 200 * time.Millisecond
	maxPause = 5 * time.Second
	// tolerance is how long a passing failure, such as a controller's restart, is kept from the pod's events.
	tolerance = 10 * time.Second
	// noSpaceTolerance is that for NoSpace. A pod that has just ended keeps its entries until kubelet unmounts them.
	noSpaceTolerance = 5 * time.Second
)

// wait is one volume on its way to being mounted. It outlasts kubelet's calls.
type wait struct {
	*Localizer
	Volume

	// busy and lastCall belong to Localizer.mu, and the rest to the call that set busy.
	busy     bool
	lastCall time.Time

	began time.Time
	grant *brokerapi.Grant
	// notBefore is when the grant's delay ends.
	notBefore time.Time
	// failure is why the grant could not be served. The broker hears it with each try, and may move the job.
	failure *brokerapi.Failure
	// told is the last failure that kubelet was given.
	told         string
	failingSince time.Time
	firstNoSpace time.Time
}

func (w *wait) run(ctx context.Context) error {
	var last error
	for {
		err := w.try(ctx)
		if err == nil {
			return nil
		}
		if ctx.Err() != nil && last != nil {
			return last
		}
		last = err
		pause, tell := w.judge(err)
		if tell {
			return err
		}
		select {
		case <-ctx.Done():
			return last
		case <-time.After(pause):
		}
	}
}

// judge says what follows a try that did not mount: a pause and another try, or telling kubelet.
func (w *wait) judge(err error) (pause time.Duration, tell bool) {
	reason := fault.ReasonOf(err).Public()
	pause = min(max(time.Since(w.began)/4, minPause), maxPause)
	switch reason {
	case brokerapi.ClaimEnded:
		return 0, true
	case reasonFetching, brokerapi.Pending, brokerapi.Superseded:
		w.failingSince = time.Time{}
		return 0, false
	case reasonEnvironmentChanged:
		pause = min(pause, time.Until(w.notBefore))
	case fault.NoSpace:
		if w.firstNoSpace.IsZero() {
			w.firstNoSpace = time.Now()
		}
		if time.Since(w.firstNoSpace) < noSpaceTolerance {
			return pause, false
		}
	case fault.Internal:
		if w.failingSince.IsZero() {
			w.failingSince = time.Now()
		}
		if time.Since(w.failingSince) < tolerance {
			return minPause, false
		}
	}
	// Figures in a message change from try to try, so news is another reason, or another grant.
	news := string(reason)
	if w.grant != nil {
		news += w.grant.Serial
	}
	tell, w.told = news != w.told, news
	return pause, tell
}

// try gets as far as it can within about one slice.
func (w *wait) try(ctx context.Context) error {
	if w.grant == nil {
		if done, err := w.remount(ctx); done {
			return err
		}
	}
	if err := w.consult(ctx); err != nil {
		return err
	}
	err := w.serve(ctx)
	switch reason := fault.ReasonOf(err).Public(); reason {
	case "", reasonFetching, reasonEnvironmentChanged:
		w.failure = nil
	case brokerapi.Superseded:
		w.grant, w.failure = nil, nil
	case fault.Internal, brokerapi.Pending, brokerapi.ClaimEnded:
	default:
		first := w.failure == nil
		w.failure = &brokerapi.Failure{Serial: w.grant.Serial, Reason: reason}
		if first { // the broker may have a cure, and then the pod need never hear of it
			return w.try(ctx)
		}
		return explain(err, w.grant)
	}
	return err
}

// explain words a failure to get a grant's items for the pod's own job.
func explain(err error, grant *brokerapi.Grant) error {
	failed, ofItem := errors.AsType[*store.EntryError](err)
	if ofItem && grant.Settled && fault.ReasonOf(err) == fault.ChecksumMismatch {
		// The digest once matched, and to edit it would not reach a pinned job.
		err = fmt.Errorf("%s: %w", failed.Item.Name, source.Changed("its bytes no longer have the pinned digest"))
	}
	if fault.ReasonOf(err).Is(fault.MovesJob) && grant.Remedy != "" {
		return fmt.Errorf("%w. %s", err, grant.Remedy)
	}
	return err
}

// consult gets a grant, or makes sure that the one we have is still wanted. With a grant in hand, a controller that is down holds nothing up.
func (w *wait) consult(ctx context.Context) error {
	var err error
	if w.grant != nil && w.failure == nil {
		err = w.Broker.Wanted(ctx, w.Claim)
	} else {
		var grant brokerapi.Grant
		request := brokerapi.GrantRequest{Claim: w.Claim, Failure: w.failure, Waited: time.Since(w.began)}
		if grant, err = w.Broker.Grant(ctx, request); err == nil {
			if w.grant == nil || w.grant.Serial != grant.Serial {
				w.failure = nil
			}
			w.grant, w.notBefore = &grant, time.Now().Add(grant.Delay)
		}
	}
	switch reason := fault.ReasonOf(err); {
	case reason == brokerapi.ClaimEnded:
		return errors.Join(err, w.Store.Release(w.ID))
	case reason == fault.Internal && w.grant != nil:
		return nil
	}
	return err
}

func (w *wait) serve(ctx context.Context) error {
	lease, err := w.acquire(ctx, store.Hold{ID: w.ID, Job: w.grant.Job, Anchor: w.anchor(), Revision: w.grant.Revision, Claim: w.Claim})
	if err != nil {
		return err
	}
	if left := time.Until(w.notBefore); left > 0 {
		return fault.New(reasonEnvironmentChanged,
			"the JobCache's items were renamed after this pod was created; it starts in %s, once kubelet has its corrected environment", left.Round(time.Second))
	}
	if w.grant.MustSettle {
		if err := w.refuseCachedPages(lease); err != nil {
			return err
		}
		request := brokerapi.SettleRequest{Claim: w.Claim, Serial: w.grant.Serial, Digests: map[content.Key]string{}}
		for i, item := range w.grant.Revision.Items {
			request.Digests[item.Key] = lease.Entries[i].Digest
		}
		if err := w.Broker.Settle(ctx, request); err != nil {
			return err
		}
	}
	if err := writeManifest(w.grant.Revision, lease); err != nil {
		return err
	}
	if err := w.attach(w.grant.Revision, lease); err != nil {
		return err
	}
	w.count(lease)
	return nil
}

// remount serves a volume that was published before, as after a reboot, with no network. If done is false it is to be published anew.
func (w *wait) remount(ctx context.Context) (done bool, err error) {
	hold, held := w.Store.Held(w.ID)
	if !held {
		return false, nil
	}
	lease, err := w.acquire(ctx, hold)
	if fault.ReasonOf(err) == reasonFetching {
		return true, err // or being verified
	}
	if err != nil || !hasManifest(lease) {
		return false, nil //nolint:nilerr // the usual way will meet the same error, and knows what to do about it
	}
	return true, w.attach(hold.Revision, lease)
}

func (w *wait) acquire(ctx context.Context, hold store.Hold) (*store.Lease, error) {
	ctx, cancel := context.WithTimeout(ctx, slice)
	defer cancel()
	lease, err := w.Store.Acquire(ctx, hold, w.Fill(w.Claim))
	if _, failed := errors.AsType[*store.EntryError](err); err != nil && !failed && ctx.Err() != nil {
		return nil, fault.New(reasonFetching, "%s; the pod starts when that is done", w.progress(hold.Revision))
	}
	return lease, err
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
		if w.grant.Revision.Items[i].OnDemand { // counted as it is read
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
