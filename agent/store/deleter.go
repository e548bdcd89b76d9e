package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/agent/store/room"
)

// maxDeletions is how many directories are deleted at once on a disk.
const maxDeletions = 4

// deleter deletes directories and pages in the background. They stay charged until their room is really free.
type deleter struct {
	store   *Store
	running int
	// postponed has the directories that are pinned, or whose deletion has failed.
	postponed set[*directory]
}

// discardLocked takes a directory out of service, and deletes it as soon as no granted hold pins it.
func (r *deleter) discardLocked(dir *directory) {
	dir.detachLocked()
	if dir.current() && dir.pinnedLocked() {
		r.postponed[dir] = true
		return
	}
	delete(r.postponed, dir)
	if dir.current() && !dir.deleting {
		dir.deleting = true
		r.running++
		dir.disk.goLocked(func() { r.delete(dir) })
	}
}

func (r *deleter) retryLocked() {
	for dir := range r.postponed {
		r.discardLocked(dir)
	}
}

// delete removes a directory. Whatever happens, the disk is then charged for exactly what is left of it.
func (r *deleter) delete(dir *directory) {
	s, d := r.store, dir.disk
	s.mu.Lock()
	defer s.unlock()
	for len(dir.users) > 0 {
		if s.waitLocked(s.ctx) != nil {
			return
		}
	}
	firstTry := dir.trashName == ""
	if firstTry {
		// A repair of the filesystem may have left the same name in the trash.
		dir.trashName = fmt.Sprintf("%.32s-%s", dir.name, newNonce())
	}
	var remains room.Space
	var err error
	if dir.current() {
		s.unlocked(func() { remains, err = r.remove(dir) })
	}
	if err != nil && firstTry && !s.closed() {
		dir.log().Error(err, "Deletion failed, and will be tried again")
	}
	freed := dir.size.Plus(dir.pages.Stats().Size).Beyond(remains)
	dir.chargeLocked(remains)
	delete(d.paged, dir)
	if err != nil {
		dir.deleting, r.postponed[dir] = false, true
	} else {
		delete(d.directories, dir)
	}
	r.doneLocked(freed)
}

// remove renames first, so that a crash leaves nothing half-deleted under its own name.
func (r *deleter) remove(dir *directory) (remains room.Space, err error) {
	s, d := r.store, dir.disk
	if err := d.deletions.Acquire(s.ctx, 1); err != nil {
		return remains, err
	}
	defer d.deletions.Release(1)
	path, trash := d.path(dir.area, dir.name), d.path(trashDir, dir.trashName)
	s.config.beforeWrite("move to trash")
	err = os.Rename(path, trash)
	s.config.beforeWrite("delete")
	switch {
	case err == nil || errors.Is(err, fs.ErrNotExist):
		err = removeTree(s.ctx, trash)
	case isFull(err): // A rename can need a block. Without its footprint, the entry is debris where it is.
		err = removeTree(s.ctx, path+"/"+footprintFile)
		if err == nil || errors.Is(err, unix.ENOTDIR) {
			err = removeTree(s.ctx, path)
		}
	}
	if err == nil || s.closed() {
		return remains, err
	}
	d.check(err)
	return sizeOf(s.ctx, path).Plus(sizeOf(s.ctx, trash)), err
}

// deletePagesLocked deletes pages that have been unlisted.
func (r *deleter) deletePagesLocked(unlisted pages.Batch) {
	if r.store.closed() {
		return
	}
	r.running++
	r.store.workers.Go(func() {
		unlisted.Delete()
		r.store.locked(func() { r.doneLocked(unlisted.Size()) })
	})
}

func (r *deleter) doneLocked(freed room.Space) {
	walk := &r.store.allocator.lastWalk
	walk.freed = walk.freed.Plus(freed)
	r.running--
	r.store.wakeLocked()
}
