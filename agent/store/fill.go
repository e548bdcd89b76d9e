package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// FillFunc puts an entry's data at staging.DataPath. It must return soon after ctx ends, and write nothing afterwards.
// After an error with the trait fault.KeepsStaging, the next try finds what this one has written.
type FillFunc func(ctx context.Context, entry content.Entry, staging *Staging) (Result, error)

// Result describes what a FillFunc has written.
type Result struct {
	// Size and Digest are those of the bytes as published. They count only for a file or an archive that is not on demand.
	Size   int64
	Digest string
	// ManifestDigest is that of ManifestFile, if the fill has written one into its MetaDir.
	ManifestDigest string
	// Unverified means that the bytes were not compared with the entry's digest, so other items must not find them by it.
	Unverified bool
	// Warning, if set, is something about the files that their user should know.
	Warning string
}

type phase int

const (
	// queued waits for a slot and for room.
	queued phase = iota
	writing
	// sealing will soon give back the room that it has reserved and not used.
	sealing
	flushing
)

// fill is one try at making an entry.
type fill struct {
	store *Store
	spec  content.Entry
	entry *entry
	// dir is the staging, whose size is the fill's reservation. predecessor is the earlier version that it links from.
	dir, predecessor *directory
	// scope is that of the hold whose FillFunc runs.
	scope  string
	ctx    context.Context
	cancel context.CancelCauseFunc
	phase  phase
	// admitted is closed when hasSlot is set. Thousands of fills may queue, so they do not all wake at each change.
	hasSlot  bool
	admitted chan struct{}
	// podSeen is whether a pod waited for the fill when slots were last assigned.
	podSeen bool
	// streamed is set once a Streaming item has needed the fill, and readable while its pods may start.
	streamed, readable bool
	// outlivedPod is set once a pod that waited for the fill is gone. The credentials may have been that pod's.
	outlivedPod bool
	// written is what the last walk of the staging found.
	written room.Space
	// unconfirmed is set until the room that evictions were to free is known to be free.
	unconfirmed bool
	// fromPeers is a part of fetched. lastProgress is when the fill began or last received bytes, in Unix nanoseconds.
	fetched, fromPeers, lastProgress atomic.Int64
}

// startFillLocked reserves size on a disk, and queues the entry's fill. The caller then assigns slots.
func (a *acquisition) startFillLocked(ctx context.Context, b *binding, d *disk, size room.Space) {
	e, s := b.entry, d.store
	if e.staged != nil && e.staged.disk != d {
		e.staged.discardLocked()
	}
	if e.staged == nil {
		e.staged = newDirectory(d, stagingDir, newName(b.item.Key))
	}
	dir := e.staged
	f := &fill{store: s, spec: b.item.Entry, entry: e, dir: dir, scope: a.hold.scope(), written: dir.size, unconfirmed: true}
	f.admitted, f.podSeen, f.streamed = make(chan struct{}), !a.hold.isPrefetch(), b.item.Streaming
	f.ctx, f.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	dir.chargeLocked(room.Space{}) // The spec decides whether its size counts as a listing's.
	dir.entry, dir.footprint.Entry = e, f.spec
	dir.addLocked(size.AtLeast(f.written))
	e.fill, e.spec, e.shown, s.fills = f, f.spec, nil, append(s.fills, f)
	e.changedLocked()
	d.goLocked(func() {
		defer f.cancel(nil)
		f.finish(f.build(a.fill))
	})
}

func (f *fill) path(name string) string { return f.dir.disk.path(stagingDir, f.dir.name, name) }

// current is false once the fill's staging has been evicted or lost. The fill may still be winding down.
func (f *fill) current() bool { return f.entry.fill == f }

func (f *fill) isIn(p phase) bool { return f.current() && f.phase == p }

// build waits for a slot and for room, runs the FillFunc, and commits.
func (f *fill) build(run FillFunc) (err error) {
	s := f.store
	var retention time.Duration
	select {
	case <-f.admitted:
	case <-f.ctx.Done():
	}
	s.locked(func() {
		err = f.reserveLocked(room.Space{})
		f.phase, retention = writing, f.entry.retention
	})
	if err != nil {
		return err
	}
	f.lastProgress.Store(time.Now().UnixNano())
	s.config.beforeWrite("stage")
	err = cmp.Or(makeDir(f.path(""), 0o700), makeDir(f.path(scratchDir), 0o700), makeDir(f.path(metaDir), 0o700))
	if f.spec.OnDemand {
		err = cmp.Or(err, makeDir(f.path(pagesDir), 0o700))
	}
	if err := cmp.Or(err, writeRetention(f.path(retentionFile), retention)); err != nil {
		return err
	}
	staging, err := os.Open(f.path(""))
	if err != nil {
		return err
	}
	defer staging.Close()
	start := s.config.now()
	result, err := run(f.ctx, f.spec, &Staging{fill: f})
	if err != nil {
		return err
	}
	found, err := f.seal()
	if err != nil {
		return err
	}
	return f.commit(staging, found, f.footprintOf(result, found, start))
}

// seal removes from the staging what is no part of the entry, and walks the rest.
func (f *fill) seal() (tree, error) {
	if err := checkData(f.path(dataName), f.spec, f.spec.Size); err != nil {
		return tree{}, fmt.Errorf("the fetch left no whole entry: %w", err)
	}
	f.store.locked(func() { f.phase = sealing })
	f.store.config.beforeWrite("drop scratch")
	f.movePacked()
	for _, name := range []string{scratchDir, retentionFile, packedDir} {
		if err := removeTree(f.ctx, f.path(name)); err != nil {
			return tree{}, err
		}
	}
	return survey(f.ctx, f.path(""))
}

// movePacked makes the packed archives a directory of their own, so that they can be evicted while the entry stays.
// They are not flushed, because a peer checks each piece against the entry's hashes.
func (f *fill) movePacked() {
	from, packed := f.path(packedDir), newDirectory(f.dir.disk, packedDir, newName(f.spec.Key))
	size := sizeOf(f.ctx, from)
	if size.Inodes <= 1 || os.Rename(from, f.dir.disk.path(packedDir, packed.name)) != nil {
		return // There are none, or they cannot be kept.
	}
	f.store.locked(func() {
		if f.dir.current() {
			f.dir.chargeLocked(f.dir.size.Beyond(size))
			f.written = f.written.Beyond(size)
			packed.addLocked(size)
			packed.attachLocked(f.dir)
		}
	})
}

func (f *fill) footprintOf(result Result, found tree, start time.Time) footprint {
	now := f.store.config.now()
	p := footprint{
		Version: formatVersion, Entry: f.spec, Size: f.spec.Size, ManifestDigest: result.ManifestDigest,
		FetchedBytes: f.fetched.Load(), FetchDuration: now.Sub(start), ReadyTime: now.UTC(),
		FromPeers: 2*f.fromPeers.Load() > f.fetched.Load(), Warning: result.Warning,
	}
	f.store.locked(func() { p.Tenant = f.entry.tenant })
	p.setTree(found)
	if result.Unverified {
		p.Entry.DigestKey = ""
	}
	if p.Size < 0 {
		p.Size = found.fileBytes
	}
	if f.spec.Kind != content.Directory && !f.spec.OnDemand {
		p.Size, p.Digest = cmp.Or(result.Size, p.Size), result.Digest
	}
	return p
}

// commit makes the entry durable before it renames it, so that it is whole or absent after any crash.
func (f *fill) commit(staging *os.File, found tree, p footprint) error {
	s, dir := f.store, f.dir
	s.config.beforeWrite("write footprint")
	size, err := p.write(f.path(footprintFile))
	if err != nil {
		return err
	}
	var retention time.Duration
	s.locked(func() {
		f.phase, f.written, dir.footprint, retention = flushing, size, p, f.entry.retention
		// The reservation becomes the real size. Its inodes need no room: they exist, and those of links were never new.
		dir.chargeLocked(room.Space{Bytes: min(dir.size.Bytes, size.Bytes), Inodes: size.Inodes})
		s.wakeLocked()
		err = f.reserveLocked(size)
	})
	if err != nil {
		return err
	}
	s.config.beforeWrite("flush")
	if began := time.Now(); s.config.Flushed != nil {
		defer func() { s.config.Flushed(time.Since(began)) }()
	}
	if err := errors.Join(markedUsage(heldMark, retention).write(staging.Name()), found.flush(staging)); err != nil {
		return err
	}
	s.config.beforeWrite("rename entry")
	if err := os.Rename(staging.Name(), dir.readyPath()); err != nil {
		return err
	}
	var pageSet *pages.Set
	if f.spec.OnDemand {
		pageSet, err = dir.disk.pages.Load(dir.readyPath(pagesDir), dir.readyPath(dataName))
	}
	dir.verifyOnce.Do(func() {}) // Its fingerprint has just been taken.
	s.locked(func() { dir.area, dir.pages = entriesDir, pageSet })
	s.config.beforeWrite("flush parent")
	return errors.Join(err, fsync(dir.disk.path(entriesDir)))
}

// finish publishes the committed directory, or deals with the failure. A reservation ends only in a commit, here or
// in a deletion, and each replaces it by what a walk has found. So no failure can leave room charged that is free.
func (f *fill) finish(err error) {
	s, e, dir := f.store, f.entry, f.dir
	interrupted := f.ctx.Err() != nil
	if err != nil && !interrupted {
		dir.disk.check(err)
	}
	s.mu.Lock()
	defer s.unlock()
	var remains room.Space
	resumable := dir.area == stagingDir && (interrupted || fault.Is(err, fault.KeepsStaging))
	if resumable && f.current() {
		s.unlocked(func() { remains = sizeOf(s.ctx, f.path("")) })
	}
	s.fills = slices.DeleteFunc(s.fills, func(other *fill) bool { return other == f })
	s.assignSlotsLocked()
	s.wakeLocked()
	if f.predecessor != nil && f.predecessor.entry != nil {
		previous := f.predecessor.entry
		previous.purgeIfDueLocked()
		previous.changedLocked()
	}
	if !f.current() || s.closed() {
		return
	}
	e.fill = nil
	// The next pod has its own credentials, and need not hear that those of an earlier one have lapsed.
	quiet := interrupted || f.outlivedPod && fault.Is(err, fault.Unauthorized)
	switch {
	case err == nil:
		e.staged = nil
		e.publishLocked(dir)
		return
	case isFull(err) || fault.ReasonOf(err) == fault.NoSpace:
		f.giveUpDiskLocked(room.Space{}, fault.New(fault.NoSpace,
			"the cache disk %s ran full: free some space, raise cache.minFree, or add to cache.disks: %w", dir.disk.Name, err))
		return
	case !quiet:
		e.failLocked(f.scope, err)
	}
	if resumable {
		if f.streamed && e.wantedByPod() { // A pod may have started on the promise of this room.
			remains = remains.AtLeast(dir.size)
		}
		dir.chargeLocked(remains)
		e.changedLocked()
	} else {
		e.demand = demand{}
		dir.discardLocked()
	}
}
