package store

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/internal/content"
)

// slot is all that is known about a key, through the copies of it that come and go.
type slot struct {
	describes content.Entry
	holds     set[*hold]
	// keep is the one of them that is a prefetch's.
	keep *hold
	// A slot has a ready entry, or a staged one, or neither. A fill writes to the staged one.
	ready, staged *entry
	fill          *fill
	// packed is the ready one's archives as published, if they are still there.
	packed *entry
	// err is the failure that snapshots show, and failures are those remembered, by scope.
	err      error
	failures map[string]*failure
	// retention is the longest in this stretch of use. With no holds, what the slot shows goes at expiry.
	retention       time.Duration
	lastUse, expiry time.Time
	// earlier is what the last stretch left. A new one never brings its expiry forward.
	earlier usage
	// retryUntil is set while a pod that was deleted before it could start may be replaced by another.
	retryUntil time.Time
	// errExpiry is when err stops showing, if that is before expiry.
	errExpiry time.Time
	purge     bool
}

// entry is one directory on one disk.
type entry struct {
	name string
	disk *disk
	// area is the disk's subdirectory that it is in.
	area string
	// slot is nil once the entry serves no key.
	slot *slot
	// bytes and inodes are what the disk is charged: what a walk has found, or the reservation of a running fill.
	bytes, inodes int64
	footprint     footprint
	verified      bool
	// checked is closed when the check that is under way ends.
	checked chan struct{}
	// users are the fills that write to it or link from it. Its deletion waits for them.
	users     set[*fill]
	discarded bool
	// stuck is set while a deletion that failed waits for another try.
	stuck bool
	// place is zero unless it is in its disk's line.
	place place
	pages pageSet
	// batch is set if this is no directory, but stands in line for these pages.
	batch []*page
	// epoch is its disk's when it was added.
	epoch int

	usage    atomic.Pointer[usage]
	stamping sync.Mutex
}

func (e *entry) readyPath(name string) string { return e.disk.path(entriesDir, e.name, name) }

// current is false for an entry that was deleted, or whose disk has been left out since.
func (e *entry) current() bool { return e.disk.entries[e.name] == e }

func (e *entry) size() space { return space{e.bytes, e.inodes} }

func (e *entry) charge(size space) {
	if e.current() {
		e.disk.charged += size.bytes - e.bytes
	}
	e.bytes, e.inodes = size.bytes, size.inodes
}

func (d *disk) add(name, area string) *entry {
	e := &entry{name: name, disk: d, area: area, epoch: d.epoch}
	d.entries[name] = e
	return e
}

func (e *entry) addUser(f *fill) {
	if e.users == nil {
		e.users = set[*fill]{}
	}
	e.users[f] = struct{}{}
}

// serves guards against a second key that leads to another tenant's bytes, or to another form of them.
func (e *entry) serves(wanted content.Entry) bool {
	has := e.footprint.Entry
	return has.Kind == wanted.Kind && (has.Namespace == "" || has.Namespace == wanted.Namespace)
}

func (s *Store) slotLocked(describes content.Entry) *slot {
	sl := s.slots[describes.Key]
	if sl == nil {
		sl = &slot{holds: set[*hold]{}}
		s.slots[describes.Key] = sl
	}
	if sl.ready == nil && sl.fill == nil {
		sl.describes = describes
	}
	return sl
}

// announceLocked tells the slot's waiters and the owner of a change in its state.
func (s *Store) announceLocked(sl *slot) {
	for h := range sl.holds {
		h.wake.fire()
	}
	s.reportLocked(sl)
}

// reportLocked follows every change to a slot. It tells the owner, and forgets a slot that has nothing left to remember.
func (s *Store) reportLocked(sl *slot) {
	sl.lineUp()
	key := sl.describes.Key
	s.changed = append(s.changed, key)
	if len(sl.holds) == 0 && sl.ready == nil && sl.staged == nil && sl.err == nil && len(sl.failures) == 0 && s.slots[key] == sl {
		delete(s.slots, key)
	}
}

// listLocked makes a committed entry the one that serves its key.
func (s *Store) listLocked(sl *slot, e *entry) {
	e.slot, sl.ready, sl.describes = sl, e, e.footprint.Entry
	sl.err, sl.failures = nil, nil
	s.byDigest.add(sl.describes.OfferedDigestKey(), e)
	s.byLineage.add(sl.describes.Lineage, e)
	delete(s.demands, sl.describes.Key)
	s.noteUsageLocked(sl)
	s.announceLocked(sl)
}

// unlistLocked parts an entry from its key, and stops the fills that use it.
func (s *Store) unlistLocked(e *entry) {
	for f := range e.users {
		f.cancel()
	}
	sl := e.slot
	if sl == nil {
		return
	}
	e.slot = nil
	e.leaveLine()
	e.absorbPages()
	switch e {
	case sl.packed:
		sl.packed = nil
	case sl.ready:
		if sl.packed != nil {
			s.discardLocked(sl.packed)
		}
		sl.ready = nil
		s.byDigest.remove(e.footprint.Entry.OfferedDigestKey(), e)
		s.byLineage.remove(e.footprint.Entry.Lineage, e)
	default:
		sl.staged, sl.fill = nil, nil
	}
	s.announceLocked(sl)
}

// showLossLocked keeps a held key in the snapshots, as Failed, until it is fetched again.
func (s *Store) showLossLocked(sl *slot, cause error) {
	if len(sl.holds) > 0 {
		sl.err = cause
	}
}

// checkRoots is the quick check of each use. It sets aside the first entry that fails it.
func (s *Store) checkRoots(entries []*entry) bool {
	for _, e := range entries {
		if err := checkData(e.readyPath(dataName), e.footprint.Entry, e.footprint.Size); err != nil {
			s.setAside(e, err)
			return false
		}
	}
	return true
}

func checkData(path string, describes content.Entry, size int64) error {
	kind := describes.Kind
	if describes.OnDemand { // its data is the listing
		kind, size = content.File, content.UnknownSize
	}
	info, err := os.Lstat(path)
	switch {
	case err != nil:
		return err
	case kind != content.File && !info.IsDir():
		return errors.New("its data is not a directory")
	case kind == content.File && !info.Mode().IsRegular():
		return errors.New("its data is not a regular file")
	case kind == content.File && size >= 0 && info.Size() != size:
		return fmt.Errorf("its file has %d bytes, not %d", info.Size(), size)
	}
	return nil
}

// verifyLocked has a ready entry checked against its fingerprint. After the channel closes, it is verified or unlisted.
func (s *Store) verifyLocked(e *entry) <-chan struct{} {
	if e.checked != nil {
		return e.checked
	}
	e.checked = make(chan struct{})
	s.startLocked(e.disk, func() {
		defer close(e.checked)
		found, err := survey(s.ctx, e.readyPath(""))
		if s.ctx.Err() != nil {
			return
		}
		if err == nil && found.fingerprint != e.footprint.Fingerprint {
			err = errors.New("a file is missing, added or of another size")
		}
		if err != nil {
			s.setAside(e, err)
			return
		}
		if found.hasOldModes {
			if err := upgradeFileModes(s.ctx, e.readyPath(dataName)); err != nil {
				s.config.Log.Error(err, "Entry keeps its old file modes until the next start", "entry", e.name)
			}
		}
		s.mu.Lock()
		defer s.unlock()
		e.verified = true
		if e.slot != nil && e.footprint.TreeInodes == 0 { // written before inodes were counted
			e.inodes = found.size.inodes + 1
		}
	})
	return e.checked
}

// setAside takes a damaged entry out of service. It is deleted once no granted hold pins it.
func (s *Store) setAside(e *entry, damage error) {
	// One unreadable entry does not condemn a disk, but a disk that is gone must not condemn its entries.
	s.checkDisk(e.disk, nil)
	s.mu.Lock()
	sl := e.slot
	if sl != nil {
		s.config.Log.Error(damage, "Entry is damaged", "entry", e.name, "disk", e.disk.Name, "uri", sl.describes.URI)
		s.discardLocked(e)
		s.showLossLocked(sl, fmt.Errorf("the cached copy is damaged, and will be fetched again at its next use: %w", damage))
	}
	s.unlock()
	if sl == nil {
		return
	}
	s.config.beforeWrite("mark damaged")
	// If this fails, the check after a restart finds the damage again.
	if os.Remove(e.readyPath(footprintFile)) == nil {
		s.mu.Lock()
		defer s.unlock()
		if !e.discarded && !e.stuck && !e.footprint.Entry.OnDemand { // whose pages are still there
			e.charge(space{e.footprint.TreeBytes, e.inodes - 1})
		}
	}
}
