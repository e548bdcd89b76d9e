package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// quarantine is how long a disk stays out after an I/O error, though it may seem well.
const quarantine = 30 * time.Second

var errDiskTaken = errors.New("another process uses it: run one agent on a node, and name each directory once in cache.disks")

// disk is a Disk's state.
type disk struct {
	Disk
	root        string
	deleteTurns chan struct{}
	flushTurns  chan struct{}
	admitting   sync.Mutex

	// lock is root, open and flocked.
	lock *os.File
	// err is why the disk is left out. It then has no entries.
	err     error
	retryAt time.Time
	// loaded is whether this process has ever read the disk's hold records.
	loaded   bool
	device   uint64
	capacity int64
	// entries is every directory that takes room: ready, staged, set aside or being deleted. charged sums their bytes.
	entries map[string]*entry
	charged int64
	// line has the entries that no pod wants, in the order of eviction.
	line    []*entry
	workers int
	pages   pageLine
	// pageWrites is the room of the pages being written, and unflushed the number that wait for their write-back.
	pageWrites int64
	unflushed  int
	// pageDeletions counts the pages that are unlisted, and still charged.
	pageDeletions int
	// epoch counts the times that the disk was left out, and charged started anew.
	epoch int
}

func (d *disk) path(parts ...string) string { return filepath.Join(d.root, filepath.Join(parts...)) }

// claim creates our directories on the disk, and locks them.
func (d *disk) claim() (*os.File, error) {
	if err := os.Mkdir(d.root, 0o700); errors.Is(err, fs.ErrNotExist) {
		if _, err := os.Readlink(d.Path); err == nil {
			return nil, errors.New("it is a symbolic link, which the agent cannot follow out of its container: put the link's target in cache.disks")
		}
		return nil, errors.New("the directory does not exist: create or mount it, or take it out of cache.disks")
	} else if err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	lock, err := os.OpenFile(d.root, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	if err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = errDiskTaken
	}
	if err == nil {
		err = makePrivate(lock)
	}
	for _, name := range topDirs {
		if err == nil {
			err = makeDir(d.path(name), 0o700)
		}
	}
	if err != nil {
		_ = lock.Close()
		return nil, err
	}
	return lock, nil
}

// makePrivate refuses a directory that another user of the host made, who could read and forge its entries.
func makePrivate(root *os.File) error {
	var stat unix.Stat_t
	if err := unix.Fstat(int(root.Fd()), &stat); err != nil {
		return err
	}
	if int(stat.Uid) != os.Geteuid() {
		return fmt.Errorf("%s belongs to user %d, not to the agent: remove it", rootName, stat.Uid)
	}
	return root.Chmod(0o700)
}

// probe checks that the disk is still the one that was locked, and takes writes.
func (d *disk) probe(lock *os.File) error {
	locked, err := lock.Stat()
	if err != nil {
		return err
	}
	current, err := os.Lstat(d.root)
	if err != nil {
		return err
	}
	if !os.SameFile(locked, current) {
		return errors.New("the directory was replaced")
	}
	for _, name := range topDirs {
		if _, err := os.Lstat(d.path(name)); err != nil {
			return err
		}
	}
	if err := os.Chtimes(d.root, time.Time{}, time.Now()); !isFull(err) {
		return err
	}
	return nil
}

// filesystem is what statfs says of a disk.
type filesystem struct{ size, free space }

// filesystemLocked reads counters that the kernel has in memory. Under the mutex, they agree with the reservations.
// It also follows a filesystem that was resized.
func (d *disk) filesystemLocked() filesystem {
	var stat unix.Statfs_t
	if d.err != nil || unix.Fstatfs(int(d.lock.Fd()), &stat) != nil {
		return filesystem{}
	}
	f := filesystem{
		size: space{int64(stat.Blocks) * stat.Frsize, int64(min(stat.Files, unlimitedInodes))},
		free: space{int64(stat.Bavail) * stat.Frsize, int64(min(stat.Ffree, unlimitedInodes))},
	}
	if stat.Files == 0 {
		f.free.inodes = unlimitedInodes
	}
	d.capacity = d.Capacity.Of(f.size.bytes)
	return f
}

// checkDisk leaves the disk out if cause, or a probe, shows that it is bad. It reports whether the disk is out.
func (s *Store) checkDisk(d *disk, cause error) bool {
	s.mu.Lock()
	lock, out := d.lock, d.err != nil
	s.unlock()
	if out {
		return true
	}
	if !isDiskFailure(cause) {
		cause = d.probe(lock)
	}
	if cause == nil {
		return false
	}
	s.mu.Lock()
	defer s.unlock()
	if d.err == nil && d.lock == lock {
		s.leaveOutLocked(d, cause)
	}
	return true
}

// leaveOutLocked forgets all that is on the disk, and touches none of it. Holds keep their pins.
func (s *Store) leaveOutLocked(d *disk, cause error) {
	s.config.Log.Error(cause, "Cache disk is left out", "disk", d.Name)
	d.err = cause
	if isDiskFailure(cause) && !errors.Is(cause, unix.EROFS) {
		d.retryAt = s.config.Now().Add(quarantine)
	}
	lost := fmt.Errorf("the cache disk %s is left out: %w", d.Name, cause)
	for _, e := range d.entries {
		if sl := e.slot; sl != nil {
			s.unlistLocked(e)
			s.showLossLocked(sl, lost)
		}
	}
	d.entries, d.charged = nil, 0
	d.epoch++
	s.settled.fire()
}

// takeBack loads a disk that was left out, if it has recovered.
func (s *Store) takeBack(d *disk) {
	s.mu.Lock()
	// A worker from before could delete what the scan has just found.
	due := d.workers == 0 && !s.config.Now().Before(d.retryAt)
	stale := d.lock
	if due {
		d.lock = nil
	}
	s.unlock()
	if !due {
		return
	}
	if stale != nil {
		_ = stale.Close()
	}
	found, err := s.scanDisk(d)
	if err != nil {
		s.mu.Lock()
		defer s.unlock()
		d.err = err
		return
	}
	s.adopt([]*scan{found})
	s.config.Log.Info("Cache disk is back", "disk", d.Name)
}
