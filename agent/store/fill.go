package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// fill is one try at making an entry. It is current while its slot points to it.
type fill struct {
	describes content.Entry
	slot      *slot
	entry     *entry
	// scope is that of the hold whose FillFunc runs.
	scope     string
	ownTurn   chan struct{}
	ctx       context.Context
	cancel    context.CancelFunc
	fetched   atomic.Int64
	published atomic.Pointer[published]
	// fromPeers is the part of fetched that came from other nodes.
	fromPeers atomic.Int64

	// lastProgress is when it began or last received bytes, in Unix nanoseconds by the real clock.
	lastProgress atomic.Int64

	// reported is fetched when Changed was last called for it.
	reported int64
	// asked and listingBytes are what the FillFunc has reserved.
	asked        space
	listingBytes int64
	// promised is the part of the reservation that is no mere estimate.
	promised       space
	awaitsEviction bool
	// refused is why Reserve ended the fill.
	refused error
	// turns are those that it holds. committing is set once it has stopped writing, except while it waits for room.
	turns             []chan struct{}
	begun, committing bool
	// outlivedPod is set once a pod that waited for it is gone. Its access to the source may have been that pod's.
	outlivedPod bool
	measured    measurement
	predecessor *entry
	// packed is what the commit has moved out of the staging.
	packed *entry
}

type published struct {
	size   int64
	digest string
}

func (f *fill) path(name string) string { return f.entry.disk.path(stagingDir, f.entry.name, name) }

func (f *fill) current() bool { return f.slot.fill == f }

// total is the reservation that a FillFunc's own figures amount to.
func (f *fill) total(asked space) space {
	return asked.plus(entryOverhead).plus(space{bytes: f.listingBytes})
}

func (f *fill) mayGrow() bool {
	return f.describes.Kind == content.Archive || f.describes.Size == content.UnknownSize
}

func (s *Store) startFillLocked(ctx context.Context, a *acquisition, w *want, r *request) *fill {
	sl := w.slot
	if sl.staged != nil && sl.staged.disk != r.disk {
		s.discardLocked(sl.staged)
	}
	if sl.staged == nil {
		sl.staged = r.disk.add(newName(w.item.Key), stagingDir)
		sl.staged.slot = sl
	}
	e := sl.staged
	f := &fill{describes: w.item.Entry, slot: sl, entry: e, scope: a.hold.scope(), promised: r.size.atLeast(e.size())}
	f.measured.written = e.size()
	f.ownTurn = s.ownTurnLocked(f.scope)
	f.ctx, f.cancel = context.WithCancel(context.WithoutCancel(ctx))
	e.charge(f.promised)
	e.addUser(f)
	sl.fill, sl.describes, sl.err = f, f.describes, nil
	s.fills[f] = struct{}{}
	s.reportLocked(sl)
	s.startLocked(e.disk, func() {
		defer f.cancel()
		done, err := s.build(f, a.fill)
		s.finish(f, done, err)
	})
	return f
}

// committed is an entry that has been renamed into place.
type committed struct {
	footprint footprint
	size      space
}

// build waits for its turn and its room, runs the FillFunc, and commits. It may return both a commit and an error.
func (s *Store) build(f *fill, run FillFunc) (*committed, error) {
	turns := s.awaitTurn(f)
	s.mu.Lock()
	f.turns = turns
	err := s.reserveLocked(f, space{}, true)
	f.begun = err == nil
	retention := f.slot.retention
	s.unlock()
	if err != nil {
		return nil, err
	}
	f.lastProgress.Store(time.Now().UnixNano())

	s.config.beforeWrite("stage")
	names := []string{"", scratchDir, metaDir}
	if f.describes.OnDemand {
		names = append(names, pagesDir)
	}
	for _, name := range names {
		if err := makeDir(f.path(name), 0o700); err != nil {
			return nil, err
		}
	}
	if err := noteRetention(f.path(retentionFile), retention); err != nil {
		return nil, err
	}
	dir, err := os.Open(f.path(""))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	start := s.config.Now()
	if err := run(f.ctx, f.describes, &Staging{store: s, fill: f}); err != nil {
		return nil, err
	}
	return s.commit(f, dir, start)
}

// commit makes the entry durable before it has its name, so that it is whole or absent after any crash.
func (s *Store) commit(f *fill, dir *os.File, start time.Time) (*committed, error) {
	if err := checkData(f.path(dataName), f.describes, f.describes.Size); err != nil {
		return nil, fmt.Errorf("the fetch left no whole entry: %w", err)
	}
	s.mu.Lock()
	f.committing = true
	s.unlock()
	s.config.beforeWrite("drop scratch")
	if err := errors.Join(removeTree(f.ctx, f.path(scratchDir)), removeFile(f.path(retentionFile))); err != nil {
		return nil, err
	}
	if err := s.setPackedApart(f); err != nil {
		return nil, err
	}
	found, err := survey(f.ctx, dir.Name())
	if err != nil {
		return nil, err
	}
	done := &committed{footprint: s.footprintOf(f, found, start)}
	data, err := json.Marshal(done.footprint)
	if err != nil {
		return nil, err
	}
	s.config.beforeWrite("write footprint")
	if err := os.WriteFile(f.path(footprintFile), data, 0o600); err != nil {
		return nil, err
	}
	info, err := os.Lstat(f.path(footprintFile))
	if err != nil {
		return nil, err
	}
	done.size = found.size.plus(space{blockBytes(info), 1})
	s.mu.Lock()
	f.measured.written, f.committing = done.size, false
	// Its inodes exist already, and those of linked files were never new.
	f.promised.inodes = done.size.inodes
	f.entry.charge(space{f.entry.bytes, done.size.inodes})
	s.settled.fire()
	err = s.reserveLocked(f, done.size, false)
	f.committing = true
	retention := f.slot.retention
	s.unlock()
	if err != nil {
		return nil, err
	}
	s.config.beforeWrite("flush")
	if err := errors.Join(marked(heldMark, retention).write(dir.Name()), found.flush(dir)); err != nil {
		return nil, err
	}
	s.config.beforeWrite("rename entry")
	if err := os.Rename(dir.Name(), f.entry.readyPath("")); err != nil {
		return nil, err
	}
	s.config.beforeWrite("flush parent")
	return done, fsync(f.entry.disk.path(entriesDir))
}

func (s *Store) footprintOf(f *fill, found tree, start time.Time) footprint {
	now := s.config.Now()
	p := footprint{
		Version: formatVersion, Entry: f.describes, Size: f.describes.Size,
		TreeBytes: found.size.bytes, TreeInodes: found.size.inodes, Fingerprint: found.fingerprint,
		FetchedBytes: f.fetched.Load(), FetchDuration: now.Sub(start), ReadyTime: now.UTC(),
		FromPeers: 2*f.fromPeers.Load() > f.fetched.Load(),
	}
	if p.Size < 0 {
		p.Size = found.fileBytes
	}
	if described := f.published.Load(); described != nil && f.describes.Kind != content.Directory {
		p.Size, p.Digest = described.size, described.digest
	}
	return p
}

// finish lists what a fill committed, or deals with its failure. A reservation ends only here or in delete,
// and both replace it by what a walk of the directory has found. So no failure can leave room charged that is free.
func (s *Store) finish(f *fill, done *committed, err error) {
	e, sl := f.entry, f.slot
	interrupted := f.ctx.Err() != nil
	if err != nil && !interrupted {
		s.checkDisk(e.disk, err)
	}
	s.mu.Lock()
	giveBack(f.turns)
	f.turns = nil
	noInodes := e.disk.filesystemLocked().free.inodes < spareInodes
	// The next pod has its own access, and need not hear that an earlier one's has lapsed.
	lapsed := f.outlivedPod && lostAccess(err)
	resumable := err != nil && done == nil &&
		(interrupted || lapsed || fault.ReasonOf(err) == fault.SourceUnavailable || errors.Is(err, ErrTryAgain))
	var remains space
	if resumable && f.current() && !s.closed {
		s.unlock()
		remains = sizeOf(s.ctx, f.path(""))
		s.mu.Lock()
	}
	defer s.unlock()
	if done != nil {
		e.area = entriesDir
	}
	delete(s.fills, f)
	s.settled.fire()
	if f.predecessor != nil {
		s.leaveLocked(f.predecessor, f)
	}
	s.leaveLocked(e, f)
	if f.packed != nil {
		defer s.attachPackedLocked(f.packed, e)
	}
	if !f.current() || s.closed {
		return
	}
	sl.fill = nil
	switch {
	case err == nil:
		sl.staged = nil
		e.footprint, e.verified = done.footprint, true
		e.charge(done.size)
		s.listLocked(sl, e)
	case isFull(err) || fault.ReasonOf(err) == fault.NoSpace:
		s.demandLocked(f.describes.Key).avoid = e.disk
		p := sl.priority()
		s.discardLocked(e)
		s.refuseHoldersLocked(sl, fault.New(fault.NoSpace, "the cache disk %s ran full (%s): free some space, raise cache.minFree, or add to cache.disks: %w",
			e.disk.Name, s.describeDisksLocked(p, nil, entryOverhead), err))
		if noInodes {
			s.evictOneLocked(e.disk, p.reach())
		}
	default:
		if !interrupted && !lapsed {
			s.rememberLocked(sl, f.scope, err)
		}
		if resumable {
			e.charge(remains)
		} else {
			s.discardLocked(e)
			delete(s.demands, f.describes.Key)
		}
		s.announceLocked(sl)
	}
}

func lostAccess(err error) bool {
	reason := fault.ReasonOf(err)
	return reason == fault.AccessDenied || reason == fault.SecretNotFound || errors.Is(err, ErrTryAgain)
}
