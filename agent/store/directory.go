package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"

	"github.com/go-logr/logr"

	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/agent/store/room"
)

// directory is one directory that takes room on a disk: a copy of an entry, a staging, packed archives, or trash.
type directory struct {
	store *Store
	disk  *disk
	// area is the subdirectory of the disk that it is in, such as entriesDir.
	area, name string
	// entry is nil unless the directory is that entry's ready, staged or packed one.
	entry *entry
	// size is what the disk is charged, without pages: what a walk has found, or the reservation of a running fill.
	size room.Space
	// position is its place in the disk's eviction queue. Its ID is nil while it is not queued.
	position room.Candidate
	// deleting is set while a deletion is under way. trashName is chosen by the first try.
	deleting  bool
	trashName string

	// The remaining fields are for a committed copy of an entry. A staging has only the footprint's Entry.
	footprint footprint
	// pages is nil unless the entry is on demand.
	pages *pages.Set
	// damage is what was wrong when the copy was read at a start, or compared with its fingerprint by verifyOnce.
	damage     error
	verifyOnce sync.Once
	// withholds counts the calls of Withhold that are not released, and withheldFor is the cause of the last.
	withholds   int
	withheldFor error
	usage       atomic.Pointer[usage]
	// footprintMu orders changes to the footprint's file, and manifestMu calls of AddManifest. Take them before Store.mu.
	footprintMu, manifestMu sync.Mutex
}

func newDirectory(d *disk, area, name string) *directory {
	return &directory{store: d.store, disk: d, area: area, name: name}
}

// addLocked makes the disk account for the directory.
func (dir *directory) addLocked(size room.Space) {
	dir.disk.directories[dir], dir.size = true, room.Space{}
	dir.chargeLocked(size)
}

func (dir *directory) chargeLocked(size room.Space) {
	if d := dir.disk; dir.current() {
		d.charged += size.Bytes - dir.size.Bytes
		if dir.footprint.Entry.OnDemand {
			d.listings = d.listings.Plus(size).Beyond(dir.size)
		}
	}
	dir.size = size
	if dir.entry != nil {
		dir.entry.rechargeLocked()
	}
}

// current is false once the directory is deleted, or its disk has been offline.
func (dir *directory) current() bool { return dir.disk.directories[dir] }

// readyPath returns a path in a committed copy.
func (dir *directory) readyPath(parts ...string) string {
	return dir.disk.path(append([]string{entriesDir, dir.name}, parts...)...)
}

func (dir *directory) log() logr.Logger {
	return dir.store.config.Log.WithValues("entry", dir.name, "disk", dir.disk.Name,
		"namespace", dir.footprint.Entry.Namespace, "uri", dir.footprint.Entry.URI)
}

// pinnedLocked reports whether a pod may have the directory mounted.
func (dir *directory) pinnedLocked() bool {
	return dir.area == entriesDir && dir.store.holds.pins[dir.name] > 0
}

// usersLocked returns the fills that write to the directory or link from it.
func (dir *directory) usersLocked() (users []*fill) {
	for _, f := range dir.store.fills {
		if f.dir == dir || f.predecessor == dir {
			users = append(users, f)
		}
	}
	return users
}

// attachLocked gives packed archives to the entry of a directory on their disk. If it has no use for them, they go.
func (dir *directory) attachLocked(home *directory) {
	if home == nil || home.entry == nil || home.entry.packed != nil || home.disk != dir.disk || !dir.current() {
		dir.discardLocked()
		return
	}
	dir.entry, home.entry.packed = home.entry, dir
	dir.entry.changedLocked()
}

// discardLocked takes the directory out of service, stops the fills that use it, and deletes it in the background as
// soon as no granted hold pins it. It stays charged until its room is really free.
func (dir *directory) discardLocked() {
	a := &dir.store.allocator
	for _, f := range dir.usersLocked() {
		f.cancel(nil)
	}
	if dir.entry != nil {
		dir.entry.detachLocked(dir)
	}
	if dir.current() && dir.pinnedLocked() {
		a.postponed[dir] = true
		return
	}
	delete(a.postponed, dir)
	if dir.current() && !dir.deleting {
		dir.deleting = true
		a.runLocked(dir.disk, &a.deleting, dir.deleteLocked)
	}
}

// deleteLocked removes the directory. Whatever happens, the disk is then charged for exactly what is left of it.
func (dir *directory) deleteLocked() {
	s, d := dir.store, dir.disk
	for len(dir.usersLocked()) > 0 && !s.closed() {
		_ = s.waitLocked(s.ctx) // Its only error ends the loop.
	}
	if s.closed() || !dir.current() {
		return
	}
	firstTry := dir.trashName == ""
	if firstTry { // A repair of the filesystem may have left the same name in the trash.
		dir.trashName = fmt.Sprintf("%.32s-%s", dir.name, newNonce())
	}
	path, trash := d.path(dir.area, dir.name), d.path(trashDir, dir.trashName)
	var remains room.Space
	var err error
	s.unlocked(func() {
		err = dir.remove(path, trash)
		if err != nil && !s.closed() && !d.check(err) {
			remains = sizeOf(s.ctx, path).Plus(sizeOf(s.ctx, trash))
		}
	})
	dir.chargeLocked(remains)
	s.allocator.lastWalk.free = nil
	if err == nil {
		delete(d.directories, dir)
		if dir.pages != nil {
			dir.pages.Unassign()
		}
		return
	}
	if firstTry && !s.closed() {
		dir.log().Error(err, "Deletion failed, and will be tried again")
	}
	dir.deleting, s.allocator.postponed[dir] = false, true
}

// remove renames first, so that a crash leaves nothing half-deleted under its own name.
func (dir *directory) remove(path, trash string) error {
	s, d := dir.store, dir.disk
	d.deletions <- struct{}{}
	defer func() { <-d.deletions }()
	if dir.pages != nil {
		dir.pages.Delete()
	}
	s.config.beforeWrite("move to trash")
	err := os.Rename(path, trash)
	s.config.beforeWrite("delete")
	switch {
	case err == nil || errors.Is(err, fs.ErrNotExist):
		return removeTree(s.ctx, trash)
	case isFull(err): // A rename can need a block. Without its footprint, the entry is debris where it is.
		_ = os.Remove(path + "/" + footprintFile)
		return removeTree(s.ctx, path)
	}
	return err
}
