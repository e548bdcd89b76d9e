// Package store keeps a node's cache on its disks: which entries are there, who holds them, and what is evicted.
// All state is on the disks, and Open rebuilds the rest. docs/disk-format.md describes the files.
//
// Store is the API. The work is done by these types:
//
//   - An entry is the state of one key. Its bytes are in a directory, which is on a disk.
//   - A hold keeps entries for a volume or a prefetch. Once they are whole it is granted, and gets a record.
//   - A fill is one try at making an entry. It runs when it has one of the slots.
//   - The allocator asks package room for a plan, and carries it out by deleting directories and pages.
//   - The accounts say what each namespace holds, and keep that within its quota.
//   - A scan reads a disk at the start, and Run does the periodic work.
//
// One mutex guards all of them, and is never held across disk I/O. Methods whose names end in Locked need it.
// Reads of on-demand pages do not take it: see package pages.
package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/go-logr/logr"

	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
)

var (
	// ErrClosed is the answer of a store after Close.
	ErrClosed = errors.New("the store is closed")
	// ErrReleased ends an Acquire or Prefetch whose hold was released, or given another revision, while it waited.
	ErrReleased = errors.New("the hold was released or replaced while it waited")
)

// Config is what Open needs.
type Config struct {
	Disks []Disk
	// MinFree is what the store leaves free on each filesystem. Unless it is zero, a tenth of the inodes stay free too.
	MinFree amount.Amount
	// Retention applies to an entry whose own retention is lost.
	Retention time.Duration
	// MaxRetention, if set, caps every retention.
	MaxRetention time.Duration
	// Label, if set, is the SELinux label for all files.
	Label string
	Log   logr.Logger
	// Changed is called when an entry's snapshot has changed or gone. It is called from any goroutine, also during
	// Open, and must not block.
	Changed func(content.Key)
	// Scale, if set, is how many times the fills of a small node may run at once.
	Scale int
	// Flushed, if set, is told how long each new entry took to flush.
	Flushed func(time.Duration)

	// now is the clock of retention and back-off, which tests move by hours.
	now func() time.Time
	// beforeWrite precedes each change to a disk, so that tests can crash there.
	beforeWrite func(step string)
}

// Store is a node's cache. It is safe for concurrent use.
type Store struct {
	config Config
	disks  []*disk
	pages  pages.Index
	// ctx ends at Close, which then waits for workers.
	ctx     context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu        sync.Mutex
	entries   entryTable
	holds     holdTable
	fills     fillQueue
	allocator allocator
	accounts  accounts
	// unverified has the copies that a scan has found, and that Run has yet to check.
	unverified []*directory
	// wakeUp is closed at the next change that anybody may be waiting for. It is nil while nobody waits.
	wakeUp chan struct{}
	// changed and unsaved are the work that unlock does after it has released the mutex.
	changed []content.Key
	unsaved []*directory
}

type set[T comparable] map[T]bool

// Open loads the disks. One that cannot be used stays offline, and shows in Stats.
// Open fails only if the configuration is wrong or another process has a disk.
func Open(config Config) (_ *Store, err error) {
	if config.now == nil {
		config.now = time.Now
	}
	if config.Changed == nil {
		config.Changed = func(content.Key) {}
	}
	if config.beforeWrite == nil {
		config.beforeWrite = func(string) {}
	}
	config.MaxRetention = cmp.Or(config.MaxRetention, math.MaxInt64)
	s := &Store{config: config}
	s.accounts = accounts{store: s, sums: room.Tenants{}, quotas: map[string]knownQuota{}}
	s.entries = entryTable{store: s, byKey: map[content.Key]*entry{}, byDigest: index{}, byLineage: index{}}
	s.holds = holdTable{store: s, byID: map[string]*hold{}, pins: map[string]int{}}
	s.allocator = allocator{store: s, postponed: set[*directory]{}}
	s.disks, err = newDisks(s)
	if err != nil {
		return nil, err
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	var scans []*scan
	for _, d := range s.disks {
		found, err := scanDisk(d)
		switch {
		case errors.Is(err, errDiskTaken):
			return nil, errors.Join(fmt.Errorf("cache disk %s: %w", d.Name, err), s.Close())
		case err != nil:
			d.offline = err
			config.Log.Error(err, "Cache disk is left out", "disk", d.Name)
		default:
			scans = append(scans, found)
		}
	}
	load(s, scans)
	return s, nil
}

// Close stops the fills, keeps what they have written for the next Open, and unlocks the disks.
func (s *Store) Close() error {
	s.locked(func() {
		s.stop()
		for _, f := range s.fills {
			f.cancel(nil)
		}
	})
	s.workers.Wait()

	s.mu.Lock()
	defer s.unlock()
	var errs []error
	for _, d := range s.disks {
		if d.lock != nil {
			errs = append(errs, d.lock.Close())
		}
		d.lock, d.offline = nil, ErrClosed
	}
	return errors.Join(errs...)
}

// Pages returns the pages of an on-demand entry. The handle can be kept: it follows the entry when that is replaced.
func (s *Store) Pages(key content.Key) pages.Handle { return s.pages.Handle(key) }

func (s *Store) closed() bool { return s.ctx.Err() != nil }

// whileOpen runs work that writes to the disks, and makes Close wait for it.
func (s *Store) whileOpen(work func() error) error {
	s.mu.Lock()
	if s.closed() {
		s.unlock()
		return ErrClosed
	}
	s.workers.Add(1)
	s.unlock()
	defer s.workers.Done()
	return work()
}

func (s *Store) locked(work func()) {
	s.mu.Lock()
	defer s.unlock()
	work()
}

// unlocked releases the mutex, which the caller holds, for the duration of work.
func (s *Store) unlocked(work func()) {
	defer s.mu.Lock()
	s.unlock()
	work()
}

// unlock releases the mutex, and then does what must not be done under it.
func (s *Store) unlock() {
	changed, unsaved := s.changed, s.unsaved
	s.changed, s.unsaved = nil, nil
	s.mu.Unlock()
	for _, dir := range unsaved {
		dir.saveUsage()
	}
	for _, key := range changed {
		s.config.Changed(key)
	}
}

// waitLocked releases the mutex until the next wakeLocked. The caller then checks again what it is waiting for.
func (s *Store) waitLocked(ctx context.Context) error {
	if s.wakeUp == nil {
		s.wakeUp = make(chan struct{})
	}
	wakeUp := s.wakeUp
	s.unlocked(func() {
		select {
		case <-wakeUp:
		case <-ctx.Done():
		case <-s.ctx.Done():
		}
	})
	if s.closed() {
		return ErrClosed
	}
	return ctx.Err()
}

func (s *Store) wakeLocked() {
	if s.wakeUp != nil {
		close(s.wakeUp)
		s.wakeUp = nil
	}
}
