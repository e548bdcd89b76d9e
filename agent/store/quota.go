package store

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// SetQuota limits what a namespace may hold. If it holds more, it loses pages and prefetches within a second. Its pods
// keep what they have. Call it before each new hold, since the quota of a namespace that has nothing is forgotten.
func (s *Store) SetQuota(namespace string, quota amount.Quota) {
	s.locked(func() {
		s.accounts.quotas[namespace] = knownQuota{quota, s.config.now()}
		if !quota.Limits() {
			delete(s.accounts.quotas, namespace)
		}
	})
}

// KeepPrefetchFor stops counting a prefetched entry for any namespace but these.
func (s *Store) KeepPrefetchFor(key content.Key, namespaces []string) {
	s.entries.with(key, func(e *entry) {
		count := len(e.prefetchers)
		maps.DeleteFunc(e.prefetchers, func(namespace string, _ bool) bool { return !slices.Contains(namespaces, namespace) })
		if len(e.prefetchers) < count {
			e.changedLocked()
		}
	})
}

// admitLocked drops a pending hold whose entries take its namespace's pods past the quota. before is what those held
// without them. A hold that adds nothing passes, so that a service can be scaled even after its quota was lowered.
// Pages and prefetches give way only once the disks have taken the hold too.
func (h *hold) admitLocked(before int64) error {
	namespace := h.Job.Namespace
	t, limited := h.store.accounts.limitedLocked(namespace)
	growth := t.Pods - before
	if !limited || growth <= 0 || h.granted() {
		return nil
	}
	for key, size := range h.Alongside {
		switch e := h.store.entries.byKey[key]; {
		case e == nil:
			growth += entryOverhead.Bytes + min(bounded(size), largestCharge)
		case !slices.Contains(e.charges.pods, namespace):
			growth += e.charges.heldBytes
		}
	}
	t.Pods = before
	if _, ok := t.Admit(growth, room.ForPod); ok {
		return nil
	}
	err := t.Refusal(namespace, growth, room.ForPod)
	h.dropLocked(err)
	return err
}

// admitPrefetchLocked counts a prefetched entry for a namespace, if its quota allows.
func (e *entry) admitPrefetchLocked(namespace string) error {
	if e.prefetchers[namespace] {
		return nil
	}
	t, limited := e.store.accounts.limitedLocked(namespace)
	if _, ok := t.Admit(e.charges.heldBytes, room.ForPrefetch); !ok && limited && !slices.Contains(e.charges.pods, namespace) {
		err := t.Refusal(namespace, e.charges.heldBytes, room.ForPrefetch)
		if e.ready == nil && e.fill == nil {
			e.prefetch.refuseLocked(err)
		}
		return err
	}
	e.prefetchers[namespace] = true
	e.usedByLocked(namespace)
	if e.rechargeLocked(); !e.isEmpty() {
		e.changedLocked()
	}
	return nil
}

func (e *entry) isEmpty() bool { return e.ready == nil && e.staged == nil }

// prefetchFailedLocked frees the quota that a prefetch has with nothing to show for it. Its next try asks again.
func (e *entry) prefetchFailedLocked(namespace string) {
	if e.isEmpty() {
		delete(e.prefetchers, namespace)
		e.rechargeLocked()
	}
}

// dropPrefetcherLocked stops counting a prefetched entry for a namespace. If it then counts for none, a whole entry can
// be evicted like an unused one, and a download that no pod waits for ends.
func (e *entry) dropPrefetcherLocked(namespace string, cause error) {
	delete(e.prefetchers, namespace)
	if len(e.prefetchers) == 0 && e.ready == nil && !e.wantedByPod() {
		if e.staged != nil {
			e.staged.discardLocked()
		}
		e.prefetch.refuseLocked(cause)
	}
	e.changedLocked()
}

// fitsQuotasLocked reports whether the entry can grow to size with no holder giving anything up.
func (e *entry) fitsQuotasLocked(size int64) bool {
	growth := size - e.charges.heldBytes
	return growth <= 0 || !slices.ContainsFunc(slices.Concat(e.charges.pods, e.charges.prefetches), func(namespace string) bool {
		t, limited := e.store.accounts.limitedLocked(namespace)
		release, ok := t.Admit(growth, room.ForOptional)
		return limited && (!ok || release != room.Release{})
	})
}

// admitGrowthLocked takes the entry from each namespace whose quota cannot take its new size, as when an archive turns
// out to be large. The fill goes on for the others, and for a pod that is already running. It ends if none is left.
func (f *fill) admitGrowthLocked(size room.Space) {
	e, a := f.entry, &f.store.accounts
	growth, refusals := size.Bytes-e.charges.heldBytes, map[string]error{}
	if growth <= 0 || len(a.quotas) == 0 || !f.current() {
		return
	}
	holders, running := slices.Concat(e.charges.pods, e.charges.prefetches), set[string]{}
	for h := range e.holds {
		running[h.Job.Namespace] = running[h.Job.Namespace] || h.granted()
	}
	var last error
	for _, namespace := range holders {
		t, limited := a.limitedLocked(namespace)
		if !limited || running[namespace] {
			continue
		}
		// The entry is taken out of the figures, so that a refusal gives its whole size.
		purpose, held := room.ForPrefetch, &t.Prefetches
		if slices.Contains(e.charges.pods, namespace) {
			purpose, held = room.ForPod, &t.Pods
		}
		*held -= e.charges.heldBytes
		if _, ok := t.Admit(size.Bytes, purpose); !ok {
			last = t.Refusal(namespace, size.Bytes, purpose)
			refusals[namespace] = last
		}
	}
	if last == nil {
		return
	}
	if len(refusals) == len(holders) {
		f.cancel(last)
		defer f.dir.discardLocked()
	}
	// The next try is then refused at once, and does not download as far again.
	e.demand = demand{e.demand.size.AtLeast(size), f.dir.disk, f.store.config.now().Add(demandMemory)}
	for h := range e.holds {
		if err := refusals[h.Job.Namespace]; err != nil && !h.isPrefetch() {
			h.dropLocked(err)
		}
	}
	for namespace, err := range refusals {
		if e.prefetchers[namespace] {
			e.dropPrefetcherLocked(namespace, err)
		}
	}
}

// enforceLocked takes pages and prefetches from the namespaces that hold more than their quotas.
func (a *accounts) enforceLocked() {
	if len(a.quotas) == 0 {
		return
	}
	all := a.allLocked()
	for namespace, quota := range a.quotas {
		if t, present := all[namespace]; present {
			a.releaseLocked(namespace, t.Excess())
		} else if a.store.config.now().Sub(quota.since) > quotaMemory {
			delete(a.quotas, namespace)
		}
	}
}

func (a *accounts) releaseLocked(namespace string, release room.Release) {
	if release.Pages > 0 {
		a.store.allocator.evictLocked(a.oldestPagesLocked(namespace, release.Pages))
	}
	if release.Prefetches == 0 {
		return
	}
	var prefetched []*entry
	for _, e := range a.store.entries.byKey {
		if slices.Contains(e.charges.prefetches, namespace) {
			prefetched = append(prefetched, e)
		}
	}
	slices.SortFunc(prefetched, func(x, y *entry) int {
		return cmp.Or(x.lastUse.Compare(y.lastUse), cmp.Compare(x.spec.Key, y.spec.Key))
	})
	for _, e := range prefetched {
		if release.Prefetches <= 0 {
			break
		}
		release.Prefetches -= e.charges.heldBytes
		e.dropPrefetcherLocked(namespace, fault.New(fault.QuotaExceeded,
			"the prefetch gave up its room in the quota of namespace %q, which is %s: prefetch less, "+
				"or ask the cluster's operator to raise the namespace's annotation %s",
			namespace, room.BytesText(a.quotaLocked(namespace)), v1alpha1.AnnotationQuota))
	}
}

// oldestPagesLocked returns that many bytes of the pages that count against a namespace's quota.
func (a *accounts) oldestPagesLocked(namespace string, bytes int64) []room.Candidate {
	var queues []iter.Seq[room.Candidate]
	for _, d := range onlineDisks(a.store.disks) {
		for tenant, group := range d.pages.Groups() {
			if tenant == namespace {
				queues = append(queues, group.Candidates)
			}
		}
	}
	return room.Oldest(queues, bytes)
}

// admitPageLocked returns the pages that a new one must replace to stay within a namespace's quota.
func (a *accounts) admitPageLocked(namespace string, size room.Space) (replaced []room.Candidate, ok bool) {
	t, limited := a.limitedLocked(namespace)
	if !limited {
		return nil, true
	}
	release, ok := t.Admit(size.Bytes, room.ForOptional)
	if release.Pages > 0 {
		replaced = a.oldestPagesLocked(namespace, release.Pages)
	}
	return replaced, ok
}
