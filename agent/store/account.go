package store

import (
	"cmp"
	"maps"
	"slices"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/amount"
)

// accounts keeps the sum of the entries' charges for each namespace.
type accounts struct {
	store *Store
	// sums has no Quota and no pages, since those change without the mutex.
	sums room.Tenants
	// quotas has those that set a limit.
	quotas map[string]amount.Quota
}

// charges is what one entry counts for.
type charges struct {
	// Each of the namespaces in pods and in prefetches holds heldBytes. No namespace is in both.
	pods, prefetches []string
	heldBytes        int64
	// storedBytes count for storedFor alone.
	storedFor   string
	storedBytes int64
}

// Usage is the state of the cache as a whole.
type Usage struct {
	CapacityBytes, UsedBytes int64
	// RoomBytes is what a pod's entries could take after every possible eviction, and LargestRoomBytes the most of that
	// on one disk.
	RoomBytes, LargestRoomBytes int64
	// Tenants has the namespaces that have a part of the cache.
	Tenants room.Tenants
}

// Usage describes the cache. Its time is linear in the number of entries.
func (s *Store) Usage() Usage {
	s.mu.Lock()
	defer s.unlock()
	snapshot, evictable := s.allocator.snapshotLocked(), make([]int64, len(s.disks))
	usage := Usage{Tenants: s.accounts.allLocked()}
	delete(usage.Tenants, "")
	for i, d := range s.disks {
		usage.CapacityBytes, usage.UsedBytes = usage.CapacityBytes+snapshot[i].Capacity, usage.UsedBytes+snapshot[i].Used
		if d.offline != nil {
			continue
		}
		evictable[i], _ = d.pages.Usage()
		for _, queue := range d.queues {
			for c := range queue.candidates {
				evictable[i] += c.Size.Bytes
			}
		}
	}
	usage.RoomBytes, usage.LargestRoomBytes = snapshot.Obtainable(evictable)
	return usage
}

// Namespaces returns those that have a part of the cache or a quota, sorted.
func (s *Store) Namespaces() (names []string) {
	s.locked(func() {
		names = slices.AppendSeq(slices.Collect(maps.Keys(s.accounts.sums)), maps.Keys(s.accounts.quotas))
	})
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
}

// QuotaBytes returns a namespace's quota on this node, or room.Unlimited.
func (s *Store) QuotaBytes(namespace string) (bytes int64) {
	s.locked(func() { bytes = s.accounts.quotaLocked(namespace) })
	return bytes
}

// quotaLocked sets no limit while no disk is online, so that the disks' failure is what a pod hears of.
func (a *accounts) quotaLocked(namespace string) int64 {
	quota, limited := a.quotas[namespace]
	if !limited {
		return room.Unlimited
	}
	var capacity int64
	for _, d := range onlineDisks(a.store.disks) {
		capacity += d.capacity
	}
	if capacity == 0 {
		return room.Unlimited
	}
	return quota.Of(capacity)
}

// allLocked returns the figures of every namespace that has any.
func (a *accounts) allLocked() room.Tenants {
	all := maps.Clone(a.sums)
	for _, d := range onlineDisks(a.store.disks) {
		for namespace, group := range d.pages.Groups() {
			if t := all[namespace]; group.Bytes() > 0 {
				t.Pages += group.Bytes()
				t.Stored += group.Bytes()
				all[namespace] = t
			}
		}
	}
	for namespace, t := range all {
		t.Quota = a.quotaLocked(namespace)
		all[namespace] = t
	}
	return all
}

// limitedLocked returns a namespace's figures, if it has a quota.
func (a *accounts) limitedLocked(namespace string) (t room.Tenant, limited bool) {
	quota := a.quotaLocked(namespace)
	if quota == room.Unlimited {
		return room.Tenant{}, false
	}
	t = a.allLocked()[namespace]
	t.Quota = quota
	return t, true
}

// add adds an entry's charges to the sums, or with a sign of -1 takes them off.
func (a *accounts) add(c charges, sign int64) {
	edit := func(namespace string, more room.Tenant) {
		t := a.sums[namespace]
		t.Pods, t.Prefetches, t.Stored = t.Pods+sign*more.Pods, t.Prefetches+sign*more.Prefetches, t.Stored+sign*more.Stored
		if a.sums[namespace] = t; t == (room.Tenant{}) {
			delete(a.sums, namespace)
		}
	}
	for _, namespace := range c.pods {
		edit(namespace, room.Tenant{Pods: c.heldBytes})
	}
	for _, namespace := range c.prefetches {
		edit(namespace, room.Tenant{Prefetches: c.heldBytes})
	}
	edit(c.storedFor, room.Tenant{Stored: c.storedBytes})
}

// rechargeLocked must follow every change to an entry's size, holds or tenant.
func (e *entry) rechargeLocked() {
	// A size that a source only claims is capped far above any disk, so that sums of many cannot overflow.
	const largest = 1 << 48
	c := charges{storedFor: e.tenant, heldBytes: max(entryOverhead.Bytes+bounded(e.spec.EagerSize()), e.demand.size.Bytes)}
	for _, dir := range []*directory{e.ready, e.staged, e.packed} {
		if dir != nil {
			c.storedBytes += dir.size.Bytes
		}
	}
	if e.ready != nil {
		c.heldBytes = e.ready.size.Bytes
	} else if e.staged != nil {
		c.heldBytes = max(c.heldBytes, e.staged.size.Bytes)
	}
	c.heldBytes = min(c.heldBytes, largest)
	for h := range e.holds {
		if !h.isPrefetch() && !slices.Contains(c.pods, h.Job.Namespace) {
			c.pods = append(c.pods, h.Job.Namespace)
		}
	}
	for namespace := range e.prefetchers {
		if !slices.Contains(c.pods, namespace) {
			c.prefetches = append(c.prefetches, namespace)
		}
	}
	slices.Sort(c.pods)
	e.store.accounts.add(e.charges, -1)
	e.charges = c
	e.store.accounts.add(c, 1)
	e.assignPagesLocked()
}

// usedByLocked makes the entry count for a namespace that uses it, if that has less of the cache than the present one.
// A namespace that scans much can so not get another's entry evicted by using it too.
func (e *entry) usedByLocked(namespace string) {
	sums := e.store.accounts.sums
	if e.tenant == "" || namespace != "" && sums[namespace].Stored <= sums[e.tenant].Stored-e.charges.storedBytes {
		e.tenant = namespace
	}
}

// assignPagesLocked makes an on-demand entry's pages count for one of the namespaces whose pods use it. That is the one
// with the largest quota, so that a small quota does not limit what the others can cache.
func (e *entry) assignPagesLocked() {
	if e.ready == nil || e.ready.pages == nil || len(e.charges.pods) == 0 {
		return
	}
	a, now := &e.store.accounts, e.ready.pages.Tenant()
	largest := slices.MaxFunc(e.charges.pods, func(x, y string) int { return cmp.Compare(a.quotaLocked(x), a.quotaLocked(y)) })
	if !slices.Contains(e.charges.pods, now) || a.quotaLocked(largest) > a.quotaLocked(now) {
		e.ready.pages.Assign(largest)
	}
}
