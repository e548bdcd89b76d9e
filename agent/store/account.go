package store

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/amount"
)

const (
	// quotaMemory is how long the quota of a namespace that has nothing on the node is kept.
	quotaMemory = 10 * time.Minute
	// largestCharge caps a size that a source only claims, far above any disk, so that sums of many cannot overflow.
	largestCharge = 1 << 48
	// maxUsers is how many of an entry's latest users are remembered.
	maxUsers = 16
)

// accounts keeps the sum of the entries' charges for each namespace.
type accounts struct {
	store *Store
	// sums has no Quota and no pages, since those change without the mutex.
	sums room.Tenants
	// quotas has those that set a limit.
	quotas map[string]knownQuota
}

type knownQuota struct {
	amount.Quota
	since time.Time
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

// Namespaces returns those that have a part of the cache, sorted.
func (s *Store) Namespaces() (names []string) {
	s.locked(func() { names = slices.Sorted(maps.Keys(s.accounts.allLocked())) })
	return slices.DeleteFunc(names, func(name string) bool { return name == "" })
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
	c.heldBytes = min(c.heldBytes, largestCharge)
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

// usedByLocked notes one of the entry's users. The caller then calls changedLocked.
func (e *entry) usedByLocked(namespace string) {
	if namespace == "" {
		return
	}
	e.users = append(slices.DeleteFunc(e.users, func(user string) bool { return user == namespace }), namespace)
	e.users, e.tenant = e.users[max(len(e.users)-maxUsers, 0):], cmp.Or(e.tenant, namespace)
}

// rebalanceLocked makes an entry that several have used count for the one that stores least. A namespace that scans
// much can so not get another's entry evicted by using it too. Each move evens the sums, so none is undone at once.
func (e *entry) rebalanceLocked() {
	if len(e.users) < 2 || e.charges.storedBytes == 0 {
		return
	}
	a := &e.store.accounts
	least := slices.MinFunc(e.users, func(x, y string) int { return cmp.Compare(a.storedLocked(x), a.storedLocked(y)) })
	if a.storedLocked(least)+e.charges.storedBytes < a.storedLocked(e.tenant) {
		e.tenant = least
		e.changedLocked()
	}
}

func (a *accounts) storedLocked(namespace string) int64 {
	stored := a.sums[namespace].Stored
	for _, d := range a.store.disks {
		if d.offline == nil {
			stored += d.pages.BytesOf(namespace)
		}
	}
	return stored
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
