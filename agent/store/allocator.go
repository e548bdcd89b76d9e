package store

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	// pageWait is how long a new page waits for the deletions that are under way.
	pageWait = 250 * time.Millisecond
	// walkPause is how many times as long as a walk of the running fills took must pass before the next, unless a
	// refusal depends on it. A walk counts as recent for that long, and for recentWalk at least.
	walkPause, recentWalk = 10, time.Second
)

// smallRemainder is what a fill may still write on a filesystem that is past minFree, rather than lose all its work.
var smallRemainder = room.Space{Bytes: 1 << 20, Inodes: 64}

// allocator gives the planner the state of the disks, and carries out its plans.
type allocator struct {
	store        *Store
	evictedBytes int64
	// lastPage is when an on-demand page last arrived.
	lastPage time.Time
	// These count the walks and deletions in the background, and the new pages that are deleting old ones.
	measuring, deleting, replacing int
	// postponed has the discarded directories that are pinned, or whose deletion has failed.
	postponed set[*directory]
	lastWalk  fillWalk
}

// fillWalk is a measurement of what the running fills have written.
type fillWalk struct {
	began, ended time.Time
	// free has the disks as they were at the beginning. It is nil once a deletion has changed their figures.
	free room.Snapshot
}

func (a *allocator) snapshotLocked() (snapshot room.Snapshot) {
	for _, d := range a.store.disks {
		snapshot = append(snapshot, d.stateLocked())
	}
	return snapshot
}

// tooLargeLocked returns TooLarge if no disk could ever take size. Offline disks count, since they may return.
func (a *allocator) tooLargeLocked(size room.Space) error {
	largest := slices.MaxFunc(a.store.disks, func(a, b *disk) int { return cmp.Compare(a.capacity, b.capacity) })
	if size.Bytes <= largest.capacity {
		return nil
	}
	return fault.New(fault.TooLarge,
		"it needs at least %s, and the largest cache disk, %s, has a capacity of %s: raise that in cache.disks",
		room.BytesText(size.Bytes), largest.Name, room.BytesText(largest.capacity))
}

func (a *allocator) busyLocked() bool { return a.measuring > 0 || a.deleting > 0 }

// runLocked counts work that changes a disk's figures, and runs it in the background with the mutex held.
func (a *allocator) runLocked(d *disk, count *int, work func()) {
	*count++
	d.goLocked(func() {
		a.store.locked(func() {
			work()
			*count--
			a.store.wakeLocked()
		})
	})
}

// planLocked plans requests. If the plan is not final, a better one may soon be possible: wait, and plan again.
func (a *allocator) planLocked(requests []room.Request, purpose room.Purpose) (plan room.Plan, final bool) {
	snapshot, tenants := a.snapshotLocked(), a.store.accounts.allLocked()
	plan = snapshot.Plan(requests, purpose, tenants)
	switch {
	case plan.Cost == room.Free || a.busyLocked():
		return plan, plan.Cost == room.Free && a.measuring == 0
	case a.store.fills.anyIn(writing) && a.lastWalk.worthRepeating(snapshot, tenants, plan, requests, purpose):
		a.measureFillsLocked(func(*fill) {})
		return plan, false
	}
	return plan, plan.Cost == room.EvictsUnused || !a.store.fills.anyIn(sealing) && a.replacing == 0
}

// worthRepeating reports whether a new walk could improve a plan. What a fill has written since the last one counts
// twice against minFree: as reserved, and as gone from the filesystem. That may cost an early eviction of something
// unused, but must not refuse a pod.
func (w fillWalk) worthRepeating(
	now room.Snapshot, tenants room.Tenants, plan room.Plan, requests []room.Request, p room.Purpose,
) bool {
	age, pause := time.Since(w.ended), walkPause*w.ended.Sub(w.began)
	recent := w.free != nil && age < max(pause, recentWalk)
	if plan.Cost == room.EvictsUnused && age < pause {
		return false
	}
	if plan.Cost == room.NoRoom && !recent { // The refusal's message needs true figures too.
		return true
	}
	// At best, the fills have written all that the filesystem has lost since a recent walk.
	best := slices.Clone(now)
	for i, d := range best {
		best[i].Unwritten = room.Space{}
		if recent {
			best[i].Unwritten = d.Unwritten.Beyond(w.free[i].Free.Beyond(d.Free))
		}
	}
	better := best.Plan(requests, p, tenants)
	return better.Cost < plan.Cost || plan.Cost == room.EvictsUnused && len(better.Victims) < len(plan.Victims)
}

// measureFillsLocked walks each fill that is writing, and then calls measured for it under the mutex.
func (a *allocator) measureFillsLocked(measured func(*fill)) {
	a.lastWalk = fillWalk{began: time.Now(), ended: time.Now(), free: a.snapshotLocked()}
	for _, f := range a.store.fills {
		if f.isIn(writing) {
			a.measureLocked(f.dir, func(size room.Space) {
				a.lastWalk.ended = time.Now()
				if f.isIn(writing) { // A commit has the final figure, and may have renamed the directory.
					f.written = size
					measured(f)
				}
			})
		}
	}
}

// measureLocked walks a directory in the background, and then calls done under the mutex.
// No room is given out meanwhile.
func (a *allocator) measureLocked(dir *directory, done func(room.Space)) {
	path := dir.disk.path(dir.area, dir.name)
	a.runLocked(dir.disk, &a.measuring, func() {
		var size room.Space
		a.store.unlocked(func() { size = sizeOf(a.store.ctx, path) })
		done(size)
	})
}

// evictLocked takes victims out of service at once, and deletes them in the background.
func (a *allocator) evictLocked(victims []room.Candidate) {
	if unlisted := a.takeLocked(victims); len(unlisted) > 0 {
		// No scan can mistake these deletions, so it does not matter which disk counts the worker.
		a.runLocked(a.store.disks[0], &a.deleting, func() {
			a.store.unlocked(unlisted.Delete)
			a.lastWalk.free = nil
		})
	}
}

// takeLocked evicts the directories among the victims. It unlists the pages, which the caller must delete.
func (a *allocator) takeLocked(victims []room.Candidate) (unlisted pages.Batch) {
	for _, victim := range victims {
		if batch, ok := victim.ID.(pages.Batch); ok {
			unlisted = append(unlisted, batch.Unlist()...)
			a.evictedBytes += victim.Size.Bytes
		}
	}
	// Directories come second, so that pages which are evicted with their entry count once.
	for _, victim := range victims {
		if dir, ok := victim.ID.(*directory); ok {
			a.evictDirectoryLocked(dir)
		}
	}
	return unlisted
}

func (a *allocator) evictDirectoryLocked(dir *directory) {
	e := dir.entry
	if e != nil && dir == e.ready {
		bytes, _ := e.progress()
		a.evictedBytes += bytes
		dir.log().V(2).Info("Evicting entry", "bytes", bytes)
	}
	dir.discardLocked()
	if e != nil && e.prefetch != nil && dir.area != packedDir {
		e.prefetch.refuseLocked(fault.New(fault.NoSpace,
			"the prefetched copy gave up its room on %s: wait for other jobs to end, or add to cache.disks", dir.disk.Name))
	}
}

func (a *allocator) retryDeletionsLocked() {
	for dir := range a.postponed {
		dir.discardLocked()
	}
}

// restoreLimitsLocked gives room back after other programs have written to a filesystem, or a capacity was lowered.
// If there is nothing to evict, it stops a fill that would write on below minFree.
func (a *allocator) restoreLimitsLocked() {
	if a.busyLocked() {
		return
	}
	overdrawn := func(f *fill) bool {
		if !f.isIn(writing) || f.spec.OnDemand {
			return false
		}
		headroom, unwritten := f.dir.disk.stateLocked().Headroom(room.ForPod), f.dir.size.Beyond(f.written)
		return headroom.Bytes < 0 && unwritten.Bytes > smallRemainder.Bytes ||
			headroom.Inodes < 0 && unwritten.Inodes > smallRemainder.Inodes
	}
	if victims := a.snapshotLocked().Surplus(a.store.accounts.allLocked()); len(victims) > 0 {
		a.evictLocked(victims)
	} else if slices.ContainsFunc(a.store.fills, overdrawn) {
		a.measureFillsLocked(func(f *fill) {
			if overdrawn(f) && a.deleting == 0 { // The deletion of one fill may leave enough for the others.
				f.stopForRoomLocked(f.dir.size)
			}
		})
	}
}

// admitPage is pages.Pool.Admit.
func (d *disk) admitPage(set *pages.Set, size room.Space, add func() bool) (done func()) {
	s, a := d.store, &d.store.allocator
	ctx, cancel := context.WithTimeout(context.Background(), pageWait)
	defer cancel()
	d.admitting.Lock()
	defer d.admitting.Unlock()
	s.mu.Lock()
	defer s.unlock()
	a.lastPage = time.Now()
	// Pages are deleted here. Reservations wait for background deletions, which a busy reader would keep going.
	replace := func(victims []room.Candidate) (onlyPages bool) {
		unlisted := a.takeLocked(victims)
		onlyPages = !a.busyLocked()
		a.replacing++
		s.unlocked(func() {
			s.config.beforeWrite("replace pages")
			unlisted.Delete()
		})
		a.replacing--
		s.wakeLocked()
		return onlyPages
	}
	for replaced := false; !s.closed(); {
		beyondQuota, ok := s.accounts.admitPageLocked(set.Tenant(), size)
		if !ok {
			return nil
		} else if len(beyondQuota) > 0 {
			replace(beyondQuota)
			continue
		}
		snapshot, request := a.snapshotLocked(), room.Request{Size: size, Disk: d.index, Affinity: room.Requires, Tenant: set.Tenant()}
		plan := snapshot.Plan([]room.Request{request}, room.ForOptional, s.accounts.allLocked())
		switch {
		// A filesystem may show freed blocks late, and more evictions would not hurry it.
		case plan.Cost == room.Free || replaced && snapshot[d.index].Used+size.Bytes <= d.capacity:
			if add() {
				done = d.addWorkerLocked()
			}
			return done
		case a.busyLocked():
			if s.waitLocked(ctx) != nil {
				return nil
			}
		case plan.Cost == room.NoRoom:
			return nil
		default:
			replaced = replace(plan.Victims)
		}
	}
	return nil
}
