package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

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
}

type phase int

const (
	// queued waits for a slot and for room.
	queued phase = iota
	writing
	// committing will soon give back the room that it has reserved and not used.
	committing
)

// fill is one try at making an entry.
type fill struct {
	store *Store
	spec  content.Entry
	entry *entry
	// dir is the staging. predecessor is the earlier version that the fill links from, and packed what the commit has
	// moved out of the staging.
	dir, predecessor, packed *directory
	// scope is that of the hold whose FillFunc runs.
	scope  string
	ctx    context.Context
	cancel context.CancelFunc
	phase  phase
	// outlivedPod is set once a pod that waited for the fill is gone. The credentials may have been that pod's.
	outlivedPod bool
	reservation
	// ownSlot is shared by the fills of the scope, and heldSlots are those that this fill must give back.
	ownSlot   chan struct{}
	heldSlots []chan struct{}

	// fromPeers is a part of fetched. lastProgress is when the fill began or last received bytes, in Unix nanoseconds.
	fetched, fromPeers, lastProgress atomic.Int64
	// reported is what fetched was when the owner was last told.
	reported int64
}

// startFillLocked reserves size on a disk, and fills the entry there in the background.
func startFillLocked(ctx context.Context, b *binding, scope string, d *disk, size room.Space, run FillFunc) {
	e, s := b.entry, d.store
	if e.staged != nil && e.staged.disk != d {
		s.deleter.discardLocked(e.staged)
	}
	if e.staged == nil {
		e.staged = newDirectory(d, stagingDir, newName(b.item.Key)).addLocked()
		e.staged.entry = e
	}
	f := &fill{store: s, spec: b.item.Entry, entry: e, dir: e.staged, scope: scope, ownSlot: ownSlotOf(scope, s.fills)}
	f.ctx, f.cancel = context.WithCancel(context.WithoutCancel(ctx))
	f.written, f.unconfirmed = f.dir.size, true
	f.dir.chargeLocked(size.AtLeast(f.dir.size))
	f.dir.addUserLocked(f)
	e.fill, e.spec, e.shown, s.fills[f] = f, f.spec, nil, true
	e.changedLocked()
	d.goLocked(func() {
		defer f.cancel()
		f.finish(f.build(run))
	})
}

func (f *fill) path(name string) string { return f.dir.disk.path(stagingDir, f.dir.name, name) }

// current is false once the fill's staging has been evicted or lost. The fill may still be winding down.
func (f *fill) current() bool { return f.entry.fill == f }

// build waits for a slot and for room, runs the FillFunc, and commits. It returns the size of the committed directory.
func (f *fill) build(run FillFunc) (size room.Space, err error) {
	s := f.store
	held := s.slots.acquire(f)
	var retention time.Duration
	s.locked(func() {
		f.heldSlots = held
		err = f.reserveLocked(room.Space{})
		if err == nil {
			f.phase, retention = writing, f.entry.retention
		}
	})
	if err != nil {
		return size, err
	}
	f.lastProgress.Store(time.Now().UnixNano())
	staging, err := f.openStaging(retention)
	if err != nil {
		return size, err
	}
	defer staging.Close()
	start := s.config.now()
	result, err := run(f.ctx, f.spec, &Staging{f})
	if err != nil {
		return size, err
	}
	found, err := f.seal()
	if err != nil {
		return size, err
	}
	return f.commit(staging, found, f.footprintOf(result, found, start))
}

func (f *fill) openStaging(retention time.Duration) (*os.File, error) {
	f.store.config.beforeWrite("stage")
	names := []string{"", scratchDir, metaDir}
	if f.spec.OnDemand {
		names = append(names, pagesDir)
	}
	for _, name := range names {
		if err := makeDir(f.path(name), 0o700); err != nil {
			return nil, err
		}
	}
	if err := writeRetention(f.path(retentionFile), retention); err != nil {
		return nil, err
	}
	return os.Open(f.path(""))
}

// seal removes from the staging what is no part of the entry, and walks the rest.
func (f *fill) seal() (tree, error) {
	if err := checkData(f.path(dataName), f.spec, f.spec.Size); err != nil {
		return tree{}, fmt.Errorf("the fetch left no whole entry: %w", err)
	}
	f.store.locked(func() { f.phase, f.estimate = committing, 0 })
	f.store.config.beforeWrite("drop scratch")
	err := errors.Join(removeTree(f.ctx, f.path(scratchDir)), removeTree(f.ctx, f.path(retentionFile)), f.movePacked())
	if err != nil {
		return tree{}, err
	}
	return survey(f.ctx, f.path(""))
}

// movePacked makes the packed archives a directory of their own, so that they can be evicted while the entry stays.
// They are not flushed, because a peer checks each piece against the entry's hashes.
func (f *fill) movePacked() error {
	from, packed := f.path(packedDir), newDirectory(f.dir.disk, packedDir, newName(f.spec.Key))
	if names, _ := namesIn(from); len(names) == 0 {
		return removeTree(f.ctx, from)
	}
	size := sizeOf(f.ctx, from)
	f.store.config.beforeWrite("move packed")
	if os.Rename(from, f.dir.disk.path(packedDir, packed.name)) != nil {
		return removeTree(f.ctx, from)
	}
	f.store.mu.Lock()
	defer f.store.unlock()
	if !f.dir.current() {
		return context.Canceled // The disk has gone offline, which has cancelled the fill.
	}
	f.packed = packed.addLocked()
	f.packed.chargeLocked(size)
	f.dir.chargeLocked(f.dir.size.Beyond(size))
	f.written = f.written.Beyond(size)
	return nil
}

func (f *fill) footprintOf(result Result, found tree, start time.Time) footprint {
	now := f.store.config.now()
	p := footprint{
		Version: formatVersion, Entry: f.spec, Size: f.spec.Size, ManifestDigest: result.ManifestDigest,
		FetchedBytes: f.fetched.Load(), FetchDuration: now.Sub(start), ReadyTime: now.UTC(),
		FromPeers: 2*f.fromPeers.Load() > f.fetched.Load(),
	}
	p.setTree(found)
	if p.Size < 0 {
		p.Size = found.fileBytes
	}
	if f.spec.Kind != content.Directory && !f.spec.OnDemand {
		p.Size, p.Digest = cmp.Or(result.Size, p.Size), result.Digest
	}
	return p
}

// commit makes the entry durable before it renames it, so that it is whole or absent after any crash.
func (f *fill) commit(staging *os.File, found tree, p footprint) (size room.Space, err error) {
	s, dir := f.store, f.dir
	s.config.beforeWrite("write footprint")
	size, err = p.write(f.path(footprintFile))
	if err != nil {
		return size, err
	}
	var retention time.Duration
	s.locked(func() {
		err = f.reserveFinalLocked(size)
		dir.footprint, retention = p, f.entry.retention
	})
	if err != nil {
		return size, err
	}
	s.config.beforeWrite("flush")
	if err := errors.Join(markedUsage(heldMark, retention).write(staging.Name()), found.flush(staging)); err != nil {
		return size, err
	}
	s.config.beforeWrite("rename entry")
	if err := os.Rename(staging.Name(), dir.readyPath()); err != nil {
		return size, err
	}
	pageSet, err := dir.loadPages()
	s.locked(func() { dir.area, dir.pages = entriesDir, pageSet })
	s.config.beforeWrite("flush parent")
	return size, errors.Join(err, fsync(dir.disk.path(entriesDir)))
}

// finish publishes the committed directory, or deals with the failure. A reservation ends only here or in a deletion,
// and both replace it by what a walk has found. So no failure can leave room charged that is free.
func (f *fill) finish(size room.Space, err error) {
	s, e, dir := f.store, f.entry, f.dir
	interrupted := f.ctx.Err() != nil
	if err != nil && !interrupted {
		dir.disk.check(err)
	}
	s.mu.Lock()
	defer s.unlock()
	f.releaseSlotsLocked()
	resumable := err != nil && dir.area == stagingDir && (interrupted || fault.Is(err, fault.KeepsStaging))
	if resumable && f.current() {
		s.unlocked(func() { size = sizeOf(s.ctx, f.path("")) })
	}
	f.unregisterLocked()
	if f.current() && !s.closed() {
		e.fill = nil
		// The next pod has its own credentials, and need not hear that those of an earlier one have lapsed.
		quiet := interrupted || f.outlivedPod && fault.Is(err, fault.Unauthorized)
		f.concludeLocked(size, err, resumable, quiet)
	}
	switch {
	case f.packed == nil:
	case e.ready == dir:
		s.entries.attachPackedLocked(f.packed, f.spec.Key)
	default:
		s.deleter.discardLocked(f.packed)
	}
}

func (f *fill) unregisterLocked() {
	delete(f.store.fills, f)
	delete(f.dir.users, f)
	f.store.wakeLocked()
	if f.predecessor == nil {
		return
	}
	delete(f.predecessor.users, f)
	if e := f.predecessor.entry; e != nil {
		e.requeueLocked()
		e.purgeIfDueLocked()
	}
}

func (f *fill) concludeLocked(size room.Space, err error, resumable, quiet bool) {
	s, e, dir := f.store, f.entry, f.dir
	switch {
	case err == nil:
		e.staged, dir.verified = nil, true
		dir.chargeLocked(size)
		s.entries.publishLocked(e, dir)
		return
	case isFull(err) || fault.ReasonOf(err) == fault.NoSpace:
		f.diskRanFullLocked(err)
		return
	case !quiet:
		e.failLocked(f.scope, err)
	}
	if resumable {
		dir.chargeLocked(size)
		e.changedLocked()
	} else {
		e.demand = demand{}
		s.deleter.discardLocked(dir)
	}
}
