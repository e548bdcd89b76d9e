// Package store keeps a node's cache on its disks: which entries are there, who holds them, and what may be evicted.
// The disks are the truth, and Open rebuilds all else from them. docs/disk-format.md describes the files.
//
// One mutex guards all state and is never held across disk I/O. Methods whose names end in Locked need it.
package store

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"

	"github.com/jobcache/jobcache/internal/content"
)

var (
	// ErrClosed is the answer of a store after Close.
	ErrClosed = errors.New("the store is closed")
	// ErrReleased ends an Acquire or Keep whose hold was released, or given another revision, while it waited.
	ErrReleased = errors.New("the hold was released or replaced while it waited")
	// ErrTryAgain in the error of a fill keeps what is staged for the next try.
	ErrTryAgain = errors.New("it will be tried again")
)

// Disk is a directory in which the store may keep entries.
type Disk struct {
	// Path is the directory as this process sees it. It is never created.
	Path string
	// Name is the host's path, for reports and messages. It defaults to Path.
	Name     string
	Capacity Amount
}

// Config is what Open needs.
type Config struct {
	Disks []Disk
	// MinFree is what the store leaves free on each filesystem. Unless it is zero, a tenth of the inodes stay free too.
	MinFree Amount
	// Retention applies to an entry whose own is lost.
	Retention time.Duration
	Log       logr.Logger
	// Changed is called when an entry's snapshot has changed or gone, from any goroutine and already during Open. It must not block.
	Changed func(content.Key)
	// Now is the clock of retention and back-off. It defaults to time.Now.
	Now func() time.Time

	// beforeWrite precedes each change to a disk, so that tests can crash there.
	beforeWrite func(step string)
}

// Store is a node's cache. It is safe for concurrent use.
type Store struct {
	config Config
	disks  []*disk
	// ctx ends at Close, which then waits for workers.
	ctx     context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup
	// fillTurns and largeFillTurns are semaphores.
	fillTurns, largeFillTurns chan struct{}
	sweeping                  sync.Mutex
	// lastPage is when an on-demand page last arrived, in Unix nanoseconds by the real clock.
	lastPage atomic.Int64

	mu        sync.Mutex
	closed    bool
	slots     map[content.Key]*slot
	byDigest  index
	byLineage index
	holds     map[string]*hold
	turns     map[string]*turn
	// pins counts the granted holds on each entry directory, by name, so that it outlasts a disk's absence.
	pins    map[string]int
	fills   set[*fill]
	demands map[content.Key]*demand
	// deleting counts deletions under way, and measuring the directories of yet unknown size. settled fires as either falls,
	// and whenever else room comes back that a reservation may have waited for.
	deleting, measuring int
	settled             signal
	evictedBytes        int64
	// freed is all that deletions have given back since Open.
	freed space
	// changed and unstamped are the work that unlock does.
	changed   []content.Key
	unstamped []*entry
}

// Open loads the disks. One that cannot be used is left out, and shows in Stats.
// Open fails only if the configuration is wrong or another process has a disk.
func Open(config Config) (*Store, error) {
	if config.Now == nil {
		config.Now = time.Now
	}
	if config.Changed == nil {
		config.Changed = func(content.Key) {}
	}
	if config.beforeWrite == nil {
		config.beforeWrite = func(string) {}
	}
	disks, err := newDisks(config.Disks)
	if err != nil {
		return nil, err
	}
	s := &Store{
		config: config, disks: disks,
		fillTurns: make(chan struct{}, maxFills), largeFillTurns: make(chan struct{}, maxLargeFills),
		slots: map[content.Key]*slot{}, byDigest: index{}, byLineage: index{},
		holds: map[string]*hold{}, turns: map[string]*turn{}, pins: map[string]int{},
		fills: set[*fill]{}, demands: map[content.Key]*demand{},
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	var scans []*scan
	for _, d := range disks {
		found, err := s.scanDisk(d)
		switch {
		case errors.Is(err, errDiskTaken):
			for _, found := range scans {
				_ = found.lock.Close()
			}
			s.stop()
			return nil, fmt.Errorf("cache disk %s: %w", d.Name, err)
		case err != nil:
			d.err = err
			config.Log.Error(err, "Cache disk is left out", "disk", d.Name)
		default:
			scans = append(scans, found)
		}
	}
	s.adopt(scans)
	return s, nil
}

func newDisks(configured []Disk) ([]*disk, error) {
	if len(configured) == 0 {
		return nil, errors.New("cache.disks is empty: name at least one directory")
	}
	var disks []*disk
	seen := map[string]bool{}
	for _, c := range configured {
		if c.Name == "" {
			c.Name = c.Path
		}
		root := filepath.Join(c.Path, rootName)
		switch {
		case !filepath.IsAbs(c.Path):
			return nil, fmt.Errorf("cache.disks: the path %q is not absolute", c.Path)
		case seen[root]:
			return nil, fmt.Errorf("cache.disks names %s twice", c.Name)
		case c.Capacity == Amount{}:
			return nil, fmt.Errorf("cache.disks: %s has a capacity of 0: give a size such as 500Gi, or a share such as 50%%", c.Name)
		}
		seen[root] = true
		disks = append(disks, &disk{
			Disk: c, root: root, capacity: c.Capacity.Of(maxBytes),
			deleteTurns: make(chan struct{}, maxDeletions), flushTurns: make(chan struct{}, maxFlushes),
		})
	}
	return disks, nil
}

// Close stops the fills, keeping what they have written for the next Open, and lets go of the disks.
func (s *Store) Close() error {
	s.mu.Lock()
	s.closed = true
	for f := range s.fills {
		f.cancel()
	}
	s.unlock()
	s.stop()
	s.workers.Wait()

	s.mu.Lock()
	defer s.unlock()
	var errs []error
	for _, d := range s.disks {
		if d.lock != nil {
			errs = append(errs, d.lock.Close())
		}
		d.lock, d.err = nil, ErrClosed
	}
	return errors.Join(errs...)
}

// unlock releases the mutex, and then does what must not be done under it.
func (s *Store) unlock() {
	changed, unstamped := s.changed, s.unstamped
	s.changed, s.unstamped = nil, nil
	s.mu.Unlock()
	for _, e := range unstamped {
		s.stamp(e)
	}
	for _, key := range changed {
		s.config.Changed(key)
	}
}

// enter makes Close wait for the caller, who must call workers.Done unless it returns false.
func (s *Store) enter() bool {
	s.mu.Lock()
	defer s.unlock()
	if !s.closed {
		s.workers.Add(1)
	}
	return !s.closed
}

// startLocked runs work in the background. Close waits for it, and so does the disk's return from being left out.
func (s *Store) startLocked(d *disk, work func()) {
	if s.closed {
		return
	}
	d.workers++
	s.workers.Go(func() {
		defer func() {
			s.mu.Lock()
			defer s.unlock()
			d.workers--
		}()
		work()
	})
}

type set[T comparable] map[T]struct{}

// index finds ready entries by a key that several may share.
type index map[content.Key]set[*entry]

func (x index) add(key content.Key, e *entry) {
	if key == "" {
		return
	}
	if x[key] == nil {
		x[key] = set[*entry]{}
	}
	x[key][e] = struct{}{}
}

func (x index) remove(key content.Key, e *entry) {
	delete(x[key], e)
	if len(x[key]) == 0 {
		delete(x, key)
	}
}

// signal wakes all who wait on it. The store's mutex guards it.
type signal struct{ fired chan struct{} }

func (g *signal) next() <-chan struct{} {
	if g.fired == nil {
		g.fired = make(chan struct{})
	}
	return g.fired
}

func (g *signal) fire() {
	if g.fired != nil {
		close(g.fired)
		g.fired = nil
	}
}
