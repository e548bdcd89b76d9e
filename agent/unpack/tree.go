package unpack

import (
	"context"
	"errors"
	"hash/maphash"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
)

// maxDirsBytes bounds the memory spent on remembering directories.
const maxDirsBytes = 1 << 20

// maxEntries is a variable so that tests can reach it in little time.
var maxEntries = content.MaxFiles

var hashSeed = maphash.MakeSeed()

type entryKind int

const (
	kindFile entryKind = iota
	kindDir
	kindSymlink
	kindHardLink
	// kindDevice is a device or a FIFO. It is not unpacked, but removes an earlier entry of its name.
	kindDevice
)

// entry is a member of a tar or a zip.
type entry struct {
	kind entryKind
	name string
	// rawName is the name as a zip stores it, if that differs from name.
	rawName string
	// target is a symbolic link's text, or the name of the entry that a hard link refers to.
	target string
	size   int64
	mtime  time.Time
}

// tree applies an archive's entries in order. A later entry replaces an earlier one of the same name.
type tree struct {
	ctx      context.Context
	disk     *disk
	writers  *writerPool
	reserved *reservation
	origins  *origins
	strip    int

	// dirs holds real directories, each with all of its ancestors, and the mtime that each must end with.
	dirs      map[string]time.Time
	dirsBytes int
	// devices holds the hashed paths of devices and FIFOs, so that hard links to them are dropped too.
	devices map[uint64]bool

	entries, stripped int
	// prefix is what was stripped from the current entry's name.
	prefix string
}

func openTree(ctx context.Context, fail context.CancelCauseFunc, dir string, opts Options) (*tree, error) {
	d, err := openDisk(dir)
	if err != nil {
		return nil, err
	}
	d.written = opts.Written
	reserved := &reservation{grow: opts.Grow, growInodes: opts.GrowInodes, freeNameBytes: content.BlockSize}
	return &tree{
		ctx: ctx, disk: d, writers: newWriterPool(ctx, fail, d), reserved: reserved, origins: newOrigins(dir, reserved),
		strip: opts.StripComponents, dirs: map[string]time.Time{".": {}}, devices: map[uint64]bool{},
	}, nil
}

func (t *tree) close() {
	_ = t.writers.workers.Wait()
	t.origins.names.Close()
	t.disk.close()
}

func (t *tree) finish() error {
	if t.entries > 0 && t.stripped == t.entries {
		return badArchive("stripComponents: %d strips every entry of the archive; lower it", t.strip)
	}
	return t.finishDirs()
}

// add unpacks an entry. For a regular file it calls writeFile with the path that the file must get.
func (t *tree) add(e entry, writeFile func(name string) error) error {
	name, err := t.locate(e)
	if err != nil || name == "" {
		return err
	}
	if skip, err := t.checkCollision(name, e); skip || err != nil {
		return err
	}
	switch e.kind {
	case kindDir:
		return t.addDir(name, e)
	case kindSymlink:
		return t.addSymlink(name, e)
	case kindHardLink:
		return t.addHardLink(name, e)
	case kindDevice:
		return t.addDevice(name)
	}
	if e.size > maxBytes {
		return tooManyBytes(e.name)
	}
	if err := t.reserved.useInode(name, e.size); err != nil {
		return err
	}
	return writeFile(name)
}

// locate counts an entry and returns its real path, which is empty if the entry is stripped.
func (t *tree) locate(e entry) (name string, err error) {
	if err := t.ctx.Err(); err != nil {
		return "", err
	}
	t.entries++
	if t.entries > maxEntries {
		return "", tooManyEntries()
	}
	t.prefix, name, err = splitName(e.name, t.strip)
	switch {
	case err != nil:
		return "", err
	case name == "":
		t.stripped++
		return "", nil
	case name == "." && e.kind != kindDir:
		return "", badArchive("entry %s has no name of its own; pack the archive again", quote(e.name))
	case t.entries == t.stripped+1:
		t.origins.firstPrefix = t.prefix
	}
	resolved, err := t.resolve(name)
	// A directory that is about to be replaced must not stay in dirs.
	_, isDir := t.dirs[resolved]
	if err != nil || t.dirsBytes <= maxDirsBytes && (!isDir || e.kind == kindDir) {
		return resolved, err
	}
	if err := t.finishDirs(); err != nil {
		return "", err
	}
	return t.resolve(resolved)
}

func (t *tree) addDir(name string, e entry) error {
	kind, err := t.enter(name)
	if err == nil && kind != unix.S_IFDIR {
		err = t.makeDir(name)
	}
	t.dirs[name] = e.mtime
	return err
}

func (t *tree) addSymlink(name string, e entry) error {
	if e.target == "" || strings.ContainsRune(e.target, 0) {
		return badArchive("entry %s is a symbolic link with no valid target; pack the archive again", quote(e.name))
	}
	if err := t.reserved.useInode(name, linkBytes(int64(len(e.target)))); err != nil {
		return err
	}
	return diskError(name, t.disk.symlink(name, e.target, e.mtime))
}

func (t *tree) addHardLink(name string, e entry) error {
	refuse := func(why string) error {
		return badArchive("entry %s is a hard link to %s, which %s", quote(e.name), quote(e.target), why)
	}
	_, target, err := splitName(e.target, t.strip)
	if err != nil {
		return refuse("is outside the archive; pack it with tar --hard-dereference")
	}
	if target == "" {
		return refuse("stripComponents strips; lower it")
	}
	if target, err = t.resolve(target); err != nil {
		return err
	}
	// Finding the target may have led through the link's own path, which is about to be cleared.
	_, isDir := t.dirs[name]
	kind, _, err := t.disk.lstat(target)
	missing := errors.Is(err, unix.ENOENT)
	switch {
	case missing && !isDir && t.devices[maphash.String(hashSeed, target)]:
		return t.addDevice(name)
	case missing || isDir || kind == unix.S_IFDIR:
		return refuse("is not an earlier file; pack it with tar --hard-dereference")
	case err != nil || target == name:
		return diskError(name, err)
	}
	if err := t.reserved.useName(name); err != nil {
		return err
	}
	return diskError(name, t.disk.link(name, target))
}

func (t *tree) addDevice(name string) error {
	t.devices[maphash.String(hashSeed, name)] = true
	return diskError(name, t.disk.root.RemoveAll(name))
}
