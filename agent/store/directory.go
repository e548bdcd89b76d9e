package store

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/go-logr/logr"

	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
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
	// users are the fills that write to it or link from it. Its deletion waits for them.
	users set[*fill]
	// position is its place in the disk's eviction queue. Its ID is nil while it is not queued.
	position room.Candidate
	// deleting is set while a deletion is under way. trashName is chosen by the first try.
	deleting  bool
	trashName string

	// The remaining fields are for a committed copy of an entry.
	footprint footprint
	// pages is nil unless the entry is on demand.
	pages               *pages.Set
	verified, verifying bool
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
func (dir *directory) addLocked() *directory {
	dir.disk.directories[dir] = true
	return dir
}

// current is false once the directory is deleted, or its disk has been offline.
func (dir *directory) current() bool { return dir.disk.directories[dir] }

// readyPath returns a path in a committed copy.
func (dir *directory) readyPath(parts ...string) string {
	return dir.disk.path(append([]string{entriesDir, dir.name}, parts...)...)
}

func (dir *directory) log() logr.Logger {
	spec := dir.footprint.Entry
	return dir.store.config.Log.WithValues(
		"entry", dir.name, "disk", dir.disk.Name, "namespace", spec.Namespace, "uri", spec.URI)
}

func (dir *directory) chargeLocked(size room.Space) {
	if dir.current() {
		dir.disk.charged += size.Bytes - dir.size.Bytes
	}
	dir.size = size
}

// pinnedLocked reports whether a pod may have the directory mounted.
func (dir *directory) pinnedLocked() bool {
	return dir.area == entriesDir && dir.store.holds.pins[dir.name] > 0
}

// mayServeLocked reports whether an entry with another key may use this copy. It must not lead to another tenant's
// bytes, or to another form of them.
func (dir *directory) mayServeLocked(wanted content.Entry) bool {
	has := dir.footprint.Entry
	return dir.withholds == 0 && has.Kind == wanted.Kind && (has.Namespace == "" || has.Namespace == wanted.Namespace)
}

func (dir *directory) addUserLocked(f *fill) {
	if dir.users == nil {
		dir.users = set[*fill]{}
	}
	dir.users[f] = true
}

func (dir *directory) cancelUsersLocked() {
	for f := range dir.users {
		f.cancel()
	}
}

// detachLocked takes the directory away from its entry, and stops the fills that use it.
func (dir *directory) detachLocked() {
	dir.cancelUsersLocked()
	e := dir.entry
	if e == nil {
		return
	}
	dir.entry = nil
	dir.disk.queue.remove(dir)
	switch dir {
	case e.packed:
		e.packed = nil
	case e.ready:
		if e.packed != nil {
			dir.store.deleter.discardLocked(e.packed)
		}
		dir.store.entries.unpublishLocked(e)
	default:
		e.staged, e.fill = nil, nil
	}
	e.changedLocked()
}

// evictionQueue is the directories of one disk that no pod needs, in the order of room.Compare.
type evictionQueue []*directory

func (q *evictionQueue) search(dir *directory) int {
	at, _ := slices.BinarySearchFunc(*q, dir, func(a, b *directory) int {
		return cmp.Or(room.Compare(a.position, b.position), cmp.Compare(a.name, b.name))
	})
	return at
}

func (q *evictionQueue) insert(dir *directory, position room.Candidate) {
	dir.position = position
	*q = slices.Insert(*q, q.search(dir), dir)
}

func (q *evictionQueue) remove(dir *directory) {
	if dir.position.ID != nil {
		at := q.search(dir)
		*q, dir.position = slices.Delete(*q, at, at+1), room.Candidate{}
	}
}

func (q *evictionQueue) candidates(yield func(room.Candidate) bool) {
	for _, dir := range *q {
		candidate := dir.position
		candidate.Size = dir.size
		if !dir.pinnedLocked() && !yield(candidate) {
			return
		}
	}
}
