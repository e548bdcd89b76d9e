package store

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/amount"
)

const (
	// offlinePeriod is how long a disk stays offline after an I/O error, even if it seems well.
	offlinePeriod = 30 * time.Second
	// maxDeletions is how many directories are deleted at once on a disk.
	maxDeletions = 4
)

var errDiskTaken = errors.New(
	"another process uses it: run one agent on a node, and name each directory once in cache.disks")

// Disk is a directory in which the store may keep entries.
type Disk struct {
	// Path is the directory as this process sees it. It is never created.
	Path string
	// Name is the host's path, for reports and messages. It defaults to Path.
	Name     string
	Capacity amount.Amount
}

// disk is the state of a Disk.
type disk struct {
	Disk
	store     *Store
	index     int
	root      string
	deletions chan struct{}
	// admitting lets one page at a time make room, so that no other page takes that room.
	admitting sync.Mutex

	// lock is root, open and flocked.
	lock *os.File
	// offline is why the disk cannot be used. It then has no directories, and is not tried again before retryAt.
	offline error
	retryAt time.Time
	// loaded is whether this process has ever read the disk's hold records.
	loaded   bool
	device   uint64
	capacity int64
	// directories has all that take room. charged sums their bytes, and listings the sizes of those that are on demand.
	directories set[*directory]
	charged     int64
	listings    room.Space
	queues      evictionQueues
	pages       *pages.Pool
	// damaged names the copies that were withheld when the disk went offline. The disk may not have recorded that.
	damaged set[string]
	// workers counts the goroutines that may write to the disk in the background.
	workers int
}

func newDisks(s *Store) ([]*disk, error) {
	if len(s.config.Disks) == 0 {
		return nil, errors.New("cache.disks is empty: name at least one directory")
	}
	var disks []*disk
	seen := set[string]{}
	for i, c := range s.config.Disks {
		c.Name = cmp.Or(c.Name, c.Path)
		root := filepath.Join(c.Path, rootName)
		switch {
		case !filepath.IsAbs(c.Path):
			return nil, fmt.Errorf("cache.disks: the path %q is not absolute", c.Path)
		case seen[root] || seen[c.Name]:
			return nil, fmt.Errorf("cache.disks names %s twice", c.Name)
		case c.Capacity == amount.Amount{}:
			return nil, fmt.Errorf("cache.disks: %s has a capacity of 0: "+
				"give a size such as 500Gi, or a share such as 50%%", c.Name)
		}
		seen[root], seen[c.Name] = true, true
		disks = append(disks, &disk{
			Disk: c, store: s, index: i, root: root, damaged: set[string]{},
			queues:   evictionQueues{},
			capacity: c.Capacity.Of(room.Unlimited), deletions: make(chan struct{}, maxDeletions),
		})
	}
	return disks, nil
}

func (d *disk) path(parts ...string) string { return filepath.Join(d.root, filepath.Join(parts...)) }

// goLocked runs work in the background. Close waits for it, and so does the disk's return from being offline.
func (d *disk) goLocked(work func()) {
	if d.store.closed() {
		return
	}
	done := d.addWorkerLocked()
	go func() {
		defer done()
		work()
	}()
}

func (d *disk) addWorkerLocked() (done func()) {
	d.workers++
	d.store.workers.Add(1)
	return func() {
		defer d.store.workers.Done()
		d.store.locked(func() { d.workers-- })
	}
}

// open creates the store's directories on an offline disk, and locks them.
func (d *disk) open() error {
	err := os.Mkdir(d.root, 0o700)
	if errors.Is(err, fs.ErrNotExist) {
		if _, err := os.Readlink(d.Path); err == nil {
			return errors.New("it is a symbolic link, which the agent cannot follow out of its container: " +
				"put the link's target in cache.disks")
		}
		return errors.New("the directory does not exist: create or mount it, or take it out of cache.disks")
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	lock, err := os.OpenFile(d.root, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	var stat unix.Stat_t
	err = unix.Fstat(int(lock.Fd()), &stat)
	s, stale := d.store, d.lock
	pool := &pages.Pool{Now: s.config.now, Closed: s.ctx.Done(), Admit: d.admitPage, Dropped: func(cause error) {
		s.config.Log.V(2).Info("Dropped a cached page", "disk", d.Name, "err", cause)
		d.check(cause)
	}}
	s.locked(func() { d.lock, d.device, d.pages = lock, stat.Dev, pool })
	_ = stale.Close() // It is nil if the disk has never been opened.
	err = cmp.Or(err, unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB))
	switch {
	case errors.Is(err, unix.EWOULDBLOCK):
		return errDiskTaken
	case err != nil:
		return err
	case int(stat.Uid) != os.Geteuid(): // That user could read and forge entries.
		return fmt.Errorf("%s belongs to user %d, not to the agent: remove it", rootName, stat.Uid)
	}
	if label := s.config.Label; label != "" {
		// A filesystem that takes no labels, such as one mounted with context=, may be readable all the same.
		if err := relabel(s.ctx, d.root, label, entryDepth); err != nil {
			s.config.Log.Error(err, "Pods may be denied this disk's files: mount it with context="+label, "disk", d.Name)
		}
	}
	err = lock.Chmod(0o700)
	for _, name := range topDirs {
		err = cmp.Or(err, makeDir(d.path(name), 0o700))
	}
	return err
}

// probe checks that the disk is still the one that was locked, and that it takes writes.
func (d *disk) probe(lock *os.File) error {
	locked, lockErr := lock.Stat()
	current, err := os.Lstat(d.root)
	if err := cmp.Or(lockErr, err); err != nil {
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

// stateLocked describes the disk to the planner. It also updates the capacity if the filesystem was resized.
// statfs reads counters that the kernel has in memory, and under the mutex they agree with the reservations.
func (d *disk) stateLocked() room.Disk {
	if d.offline != nil {
		return room.Disk{Name: d.Name, Offline: d.offline}
	}
	pageBytes, unwrittenPages := d.pages.Usage()
	state := room.Disk{
		Name: d.Name, Device: d.device, Used: d.charged + pageBytes, Listings: d.listings,
		Unwritten: room.Space{Bytes: unwrittenPages},
	}
	var stat unix.Statfs_t
	if unix.Fstatfs(int(d.lock.Fd()), &stat) == nil {
		state.Size = room.Space{Bytes: int64(stat.Blocks) * stat.Frsize, Inodes: int64(min(stat.Files, room.Unlimited))}
		state.Free = room.Space{Bytes: int64(stat.Bavail) * stat.Frsize, Inodes: int64(min(stat.Ffree, room.Unlimited))}
		if stat.Files == 0 { // The filesystem does not count inodes, as btrfs does not.
			state.Free.Inodes = room.Unlimited
		}
		d.capacity = d.Capacity.Of(state.Size.Bytes)
	}
	state.Capacity, state.MinFree = d.capacity, d.store.config.MinFree.Of(state.Size.Bytes)
	for _, queue := range d.queues {
		state.Queues = append(state.Queues, queue.candidates)
	}
	for _, group := range d.pages.Groups() {
		state.Queues = append(state.Queues, group.Candidates)
	}
	for _, f := range d.store.fills {
		if f.dir.disk == d && f.current() {
			state.Unwritten = state.Unwritten.Plus(f.dir.size.Beyond(f.written))
		}
	}
	return state
}

// check takes the disk offline if cause, or else a probe, shows that it is bad. It reports whether it is offline.
func (d *disk) check(cause error) (offline bool) {
	var lock *os.File
	d.store.locked(func() { lock, offline = d.lock, d.offline != nil })
	if offline {
		return true
	}
	if !isDiskFailure(cause) {
		cause = d.probe(lock)
	}
	if cause != nil {
		d.store.locked(func() {
			if d.offline == nil && d.lock == lock {
				d.markOfflineLocked(cause)
			}
		})
	}
	return cause != nil
}

// markOfflineLocked forgets all that is on the disk, and touches none of it. Holds keep their pins.
func (d *disk) markOfflineLocked(cause error) {
	d.store.config.Log.Error(cause, "Cache disk is left out", "disk", d.Name)
	if isDiskFailure(cause) && !errors.Is(cause, unix.EROFS) {
		d.retryAt = d.store.config.now().Add(offlinePeriod)
	}
	lost := d.directories
	d.offline, d.directories, d.charged, d.listings = cause, nil, 0, room.Space{}
	for dir := range lost {
		if dir.withholds > 0 {
			d.damaged[dir.name] = true
		}
		if e := dir.entry; e != nil {
			dir.discardLocked()
			e.showLossLocked(fmt.Errorf("the cache disk %s is left out: %w", d.Name, cause))
		}
	}
	d.store.wakeLocked()
}

// bringOnline loads an offline disk again if it has recovered.
func (d *disk) bringOnline() {
	s := d.store
	var due bool
	// A worker from before could delete what the scan has just found.
	s.locked(func() { due = d.workers == 0 && !s.config.now().Before(d.retryAt) })
	if !due {
		return
	}
	found, err := scanDisk(d)
	if err != nil {
		s.locked(func() { d.offline = err })
		return
	}
	load(s, []*scan{found})
	s.config.Log.Info("Cache disk is back", "disk", d.Name)
}
