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

// tree applies an archive's entries in order: a later one replaces whatever an earlier one left at its path.
type tree struct {
	ctx    context.Context
	disk   *disk
	crew   *crew
	budget budget
	strip  int

	// dirs holds real directories, each with all of its ancestors, and the mtime that each must end with.
	dirs      map[string]time.Time
	dirsBytes int
	// dropped holds the hashed paths of devices and FIFOs, so that hard links to them are dropped too.
	dropped map[uint64]bool

	entries, stripped int
	// onClose, if set, frees what the workers used.
	onClose func()
}

var hashSeed = maphash.MakeSeed()

func openTree(ctx context.Context, fail context.CancelCauseFunc, dir string, opts Options) (*tree, error) {
	d, err := openDisk(dir)
	if err != nil {
		return nil, err
	}
	return &tree{
		ctx: ctx, disk: d, crew: startCrew(ctx, fail, d), strip: opts.StripComponents,
		budget: budget{grow: opts.Grow, growInodes: opts.GrowInodes, nameCredit: content.BlockSize},
		dirs:   map[string]time.Time{".": {}}, dropped: map[uint64]bool{},
	}, nil
}

func (t *tree) close() {
	t.crew.stop()
	t.disk.close()
	if t.onClose != nil {
		t.onClose()
	}
}

func (t *tree) finish() error {
	if t.entries > 0 && t.stripped == t.entries {
		return bad("stripComponents: %d strips every entry of the archive; lower it", t.strip)
	}
	return t.sealDirs()
}

// admit counts an entry and returns its real path, which is empty if the entry is stripped.
func (t *tree) admit(entry string) (string, error) {
	if err := t.ctx.Err(); err != nil {
		return "", err
	}
	name, err := relative(entry, t.strip)
	if err != nil {
		return "", err
	}
	if t.entries++; t.entries > maxEntries {
		return "", tooManyEntries()
	}
	if name == "" {
		t.stripped++
		return "", nil
	}
	if t.dirsBytes > maxDirsBytes {
		if err := t.sealDirs(); err != nil {
			return "", err
		}
	}
	return t.resolve(name)
}

// place is admit for an entry that is no directory, and so may do away with one.
func (t *tree) place(entry string) (string, error) {
	name, err := t.admit(entry)
	if _, isDir := t.dirs[name]; err != nil || !isDir {
		return name, err
	}
	if name == "." {
		return "", bad("entry %s has no name of its own; pack the archive again", quote(entry))
	}
	if err := t.sealDirs(); err != nil {
		return "", err
	}
	return t.resolve(name)
}

func (t *tree) addDir(entry string, mtime time.Time) error {
	name, err := t.admit(entry)
	if err != nil || name == "" {
		return err
	}
	kind, err := t.enter(name)
	if err == nil && kind != unix.S_IFDIR {
		err = t.makeDir(name)
	}
	if err != nil {
		return err
	}
	t.dirs[name] = mtime
	return nil
}

func (t *tree) addSymlink(entry, text string, mtime time.Time) error {
	name, err := t.place(entry)
	if err != nil || name == "" {
		return err
	}
	if text == "" || strings.ContainsRune(text, 0) {
		return bad("entry %s is a symbolic link with no valid target; pack the archive again", quote(entry))
	}
	if err := t.budget.spendInode(name); err != nil {
		return err
	}
	if err := t.budget.spend(linkBytes(int64(len(text)))); err != nil {
		return err
	}
	return diskError(name, t.disk.symlink(name, text, mtime))
}

func (t *tree) addHardLink(entry, targetEntry string) error {
	name, err := t.place(entry)
	if err != nil || name == "" {
		return err
	}
	target, err := relative(targetEntry, t.strip)
	if err != nil {
		return bad("entry %s is a hard link to %s, which is outside the archive; pack it with tar --hard-dereference", quote(entry), quote(targetEntry))
	}
	if target == "" {
		return bad("entry %s is a hard link to %s, which stripComponents strips; lower it", quote(entry), quote(targetEntry))
	}
	if target, err = t.resolve(target); err != nil {
		return err
	}
	// Finding the target may have led through the link's own place, which is about to be cleared.
	_, isDir := t.dirs[name]
	stat, err := t.disk.lstat(target)
	missing := errors.Is(err, unix.ENOENT)
	switch {
	case missing && !isDir && t.dropped[maphash.String(hashSeed, target)]:
		return t.dropAt(name)
	case missing || isDir || stat.Mode&unix.S_IFMT == unix.S_IFDIR:
		return bad("entry %s is a hard link to %s, which is not an earlier file; pack it with tar --hard-dereference", quote(entry), quote(targetEntry))
	case err != nil || target == name:
		return diskError(name, err)
	}
	if err := t.budget.spendName(name); err != nil {
		return err
	}
	return diskError(name, t.disk.link(name, target))
}

// drop takes a device or a FIFO, which replaces an earlier entry with nothing.
func (t *tree) drop(entry string) error {
	name, err := t.place(entry)
	if err != nil || name == "" {
		return err
	}
	return t.dropAt(name)
}

func (t *tree) dropAt(name string) error {
	t.dropped[maphash.String(hashSeed, name)] = true
	return diskError(name, t.disk.remove(name))
}
