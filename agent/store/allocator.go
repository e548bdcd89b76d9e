package store

import (
	"cmp"
	"context"
	"fmt"
	"maps"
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
	// measuring counts the directories that are being walked. No room is given out until their sizes are known.
	measuring int
	lastWalk  fillWalk
}

// fillWalk is a measurement of what the running fills have written.
type fillWalk struct {
	began, ended time.Time
	// free is what each disk's filesystem had free at the beginning, and freed what deletions have given back since.
	free  map[string]room.Space
	freed room.Space
}

func (a *allocator) snapshotLocked() (snapshot room.Snapshot) {
	for _, d := range a.store.disks {
		if d.offline != nil {
			snapshot.Offline = append(snapshot.Offline, fmt.Sprintf("%s is left out: %v", d.Name, d.offline))
		} else {
			snapshot.Disks = append(snapshot.Disks, d.stateLocked())
		}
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

func (a *allocator) busyLocked() bool { return a.measuring > 0 || a.store.deleter.running > 0 }

// planLocked plans requests. If the plan is not final, a better one may soon be possible: wait, and plan again.
func (a *allocator) planLocked(requests []room.Request, purpose room.Purpose) (plan room.Plan, final bool) {
	if a.measuring > 0 {
		return plan, false
	}
	snapshot := a.snapshotLocked()
	plan = snapshot.Plan(requests, purpose)
	if plan.Cost == room.Free || a.busyLocked() {
		return plan, plan.Cost == room.Free
	}
	var anyEstimate, anyWriting, anyCommitting bool
	for f := range a.store.fills {
		if f.current() {
			anyEstimate = anyEstimate || f.reserved() != f.dir.size
			anyWriting, anyCommitting = anyWriting || f.phase == writing, anyCommitting || f.phase == committing
			f.estimate = 0
		}
	}
	switch {
	case anyEstimate:
		return a.planLocked(requests, purpose)
	case anyWriting && a.lastWalk.worthRepeating(snapshot, plan, requests, purpose):
		a.measureFillsLocked(func(*fill) {})
		return plan, false
	}
	// A commit gives back the rest of its reservation, and makes its packed archives evictable.
	return plan, plan.Cost == room.EvictsUnused || !anyCommitting
}

// worthRepeating reports whether a new walk could improve a plan. What a fill has written since the last one counts
// twice against minFree: as reserved, and as gone from the filesystem. That may cost an early eviction of something
// unused, but must not refuse a pod.
func (w fillWalk) worthRepeating(now room.Snapshot, plan room.Plan, requests []room.Request, p room.Purpose) bool {
	age, pause := time.Since(w.ended), walkPause*w.ended.Sub(w.began)
	recent := age < max(pause, recentWalk)
	if plan.Cost == room.EvictsUnused && age < pause {
		return false
	}
	if plan.Cost == room.NoRoom && !recent { // The refusal's message needs true figures too.
		return true
	}
	// At best, the fills have written all that the filesystem has lost since a recent walk.
	best := room.Snapshot{Disks: slices.Clone(now.Disks)}
	for i, d := range best.Disks {
		best.Disks[i].Unwritten = room.Space{}
		if recent {
			best.Disks[i].Unwritten = d.Unwritten.Beyond(w.free[d.Name].Plus(w.freed).Beyond(d.Free))
		}
	}
	better := best.Plan(requests, p)
	return better.Cost < plan.Cost || plan.Cost == room.EvictsUnused && len(better.Victims) < len(plan.Victims)
}

// measureFillsLocked walks each fill that is writing, and then calls measured for it under the mutex.
func (a *allocator) measureFillsLocked(measured func(*fill)) {
	a.lastWalk = fillWalk{began: time.Now(), ended: time.Now(), free: map[string]room.Space{}}
	for _, d := range a.snapshotLocked().Disks {
		a.lastWalk.free[d.Name] = d.Free
	}
	for f := range a.store.fills {
		if !f.current() || f.phase != writing {
			continue
		}
		a.measureLocked(f.dir, func(size room.Space) {
			a.lastWalk.ended = time.Now()
			if f.phase == writing { // A commit has the final figure, and may have renamed the directory.
				f.written = size
			}
			measured(f)
		})
	}
}

// measureLocked walks a directory in the background, and then calls done under the mutex.
func (a *allocator) measureLocked(dir *directory, done func(room.Space)) {
	a.measuring++
	path := dir.disk.path(dir.area, dir.name)
	dir.disk.goLocked(func() {
		size := sizeOf(a.store.ctx, path)
		a.store.mu.Lock()
		defer a.store.unlock()
		done(size)
		a.measuring--
		a.store.wakeLocked()
	})
}

// evictLocked takes victims out of service at once, and deletes them in the background.
func (a *allocator) evictLocked(victims []room.Candidate) {
	unlisted := a.takeLocked(victims)
	if len(unlisted) > 0 {
		a.store.deleter.deletePagesLocked(unlisted)
	}
}

// takeLocked evicts the directories among the victims. It unlists the pages, which the caller must delete.
func (a *allocator) takeLocked(victims []room.Candidate) (unlisted pages.Batch) {
	for _, victim := range victims {
		if batch, ok := victim.ID.(pages.Batch); ok {
			unlisted = append(unlisted, batch.Unlist()...)
		}
	}
	a.evictedBytes += unlisted.Size().Bytes
	// Directories come second, so that pages which are evicted with their entry count once.
	for _, victim := range victims {
		if dir, ok := victim.ID.(*directory); ok {
			a.evictDirectoryLocked(dir)
		}
	}
	return unlisted
}

func (a *allocator) evictDirectoryLocked(dir *directory) {
	if dir.area == entriesDir {
		a.evictedBytes += dir.size.Bytes + dir.pages.Stats().ListedBytes
		dir.log().V(2).Info("Evicting entry", "bytes", dir.size.Bytes)
	}
	e := dir.entry
	a.store.deleter.discardLocked(dir)
	if e != nil && e.prefetch != nil && dir.area != packedDir {
		e.prefetch.refuseLocked(fault.New(fault.NoSpace,
			"the prefetched copy gave up its room on %s: wait for other jobs to end, or add to cache.disks", dir.disk.Name))
	}
}

// evictOneLocked evicts the first candidate on a disk's filesystem, and reports whether there was one.
func (a *allocator) evictOneLocked(d *disk, purpose room.Purpose) bool {
	victims := a.snapshotLocked().NextVictim(d.device, purpose)
	a.evictLocked(victims)
	return len(victims) > 0
}

// restoreLimitsLocked gives room back after other programs have written to a filesystem, or a capacity was lowered.
// If there is nothing to evict, it stops a fill that would write on below minFree.
func (a *allocator) restoreLimitsLocked() {
	if a.busyLocked() {
		return
	}
	if victims := a.snapshotLocked().Surplus(); len(victims) > 0 {
		a.evictLocked(victims)
		return
	}
	overdrawn := func(f *fill) bool {
		if !f.current() || f.phase != writing || f.spec.OnDemand {
			return false
		}
		headroom, unwritten := f.dir.disk.stateLocked().Headroom(room.ForPod), f.dir.size.Beyond(f.written)
		return headroom.Bytes < 0 && unwritten.Bytes > smallRemainder.Bytes ||
			headroom.Inodes < 0 && unwritten.Inodes > smallRemainder.Inodes
	}
	if slices.ContainsFunc(slices.Collect(maps.Keys(a.store.fills)), overdrawn) {
		a.measureFillsLocked(func(f *fill) {
			// The deletion of one fill may leave enough for the others.
			if overdrawn(f) && a.store.deleter.running == 0 {
				f.stopForRoomLocked(f.dir.size)
			}
		})
	}
}

// admitPage is pages.Config.Admit for the pages of dir.
func (a *allocator) admitPage(dir *directory, size room.Space, add func() bool) (done func()) {
	s, d := a.store, dir.disk
	ctx, cancel := context.WithTimeout(context.Background(), pageWait)
	defer cancel()
	d.admitting.Lock()
	defer d.admitting.Unlock()
	s.mu.Lock()
	defer s.unlock()
	a.lastPage = time.Now()
	request := []room.Request{{Size: size, StagedOn: d.Name, Fixed: true}}
	for replaced := false; dir.entry != nil && !s.closed(); {
		plan := a.snapshotLocked().Plan(request, room.ForOptional)
		// A filesystem may show freed blocks late, and more evictions would not hurry it.
		if plan.Cost == room.Free || replaced && d.stateLocked().Used+size.Bytes <= d.capacity {
			if add() {
				done = d.addWorkerLocked()
			}
			break
		}
		if a.busyLocked() {
			if s.waitLocked(ctx) != nil {
				break
			}
			continue
		}
		if plan.Cost == room.NoRoom {
			break
		}
		// Pages are deleted here. Reservations wait for background deletions, which a busy reader would keep going.
		unlisted := a.takeLocked(plan.Victims)
		replaced = !a.busyLocked() // No directory was among the victims.
		s.unlocked(unlisted.Delete)
	}
	return done
}

// loadPages lists the pages of a committed copy. It returns nil if the entry is not on demand.
func (dir *directory) loadPages() (*pages.Set, error) {
	if !dir.footprint.Entry.OnDemand {
		return nil, nil
	}
	s := dir.store
	return pages.Load(pages.Config{
		Dir: dir.readyPath(pagesDir), ListingPath: dir.readyPath(dataName), Now: s.config.now, Closed: s.ctx.Done(),
		Admit: func(size room.Space, add func() bool) func() { return s.allocator.admitPage(dir, size, add) },
		Dropped: func(cause error) {
			dir.log().V(2).Info("Dropped a cached page", "err", cause)
			dir.disk.check(cause)
		},
	})
}
