package unpack

import (
	"errors"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"golang.org/x/sys/unix"
)

// maxLinkHops is the kernel's own limit.
const maxLinkHops = 40

// relative turns an entry's name into a clean path below the top, which is ".".
// It is empty if stripping leaves nothing. As in tar, a leading "./" counts as a component.
func relative(name string, strip int) (string, error) {
	if strings.ContainsRune(name, 0) {
		return "", bad("entry %s has a NUL byte in its name; pack the archive again", quote(name))
	}
	if strings.Contains(name, "..") && slices.Contains(strings.Split(name, "/"), "..") {
		return "", outside(name)
	}
	rest := strings.TrimLeft(name, "/")
	for range strip {
		_, rest, _ = strings.Cut(rest, "/")
		if rest = strings.TrimLeft(rest, "/"); rest == "" {
			return "", nil
		}
	}
	if rest = path.Clean(rest); len(rest) >= unix.PathMax {
		return "", nameTooLong(name)
	}
	return rest, nil
}

// resolve follows the links among a path's directories, and makes the directories that are missing.
// No worker has the path that it returns still to write.
func (t *tree) resolve(name string) (string, error) {
	if _, known := t.dirs[path.Dir(name)]; !known {
		dir, err := t.walk(name)
		if err != nil {
			return "", err
		}
		name = path.Join(dir, path.Base(name))
	}
	return name, t.crew.settle(name)
}

// walk returns the real directory that holds name.
func (t *tree) walk(name string) (string, error) {
	dir, rest, hops := ".", path.Dir(name), 0
	for rest != "" {
		var element string
		element, rest, _ = strings.Cut(rest, "/")
		if element == ".." && dir == "." {
			return "", outside(name)
		}
		next := path.Join(dir, element)
		kind, err := t.enter(next)
		if err != nil {
			return "", err
		}
		switch kind {
		case unix.S_IFDIR:
			dir = next
		case unix.S_IFLNK:
			text, err := t.disk.readlink(next)
			if err != nil {
				return "", diskError(name, err)
			}
			if path.IsAbs(text) {
				return "", outside(name)
			}
			if hops++; hops > maxLinkHops {
				return "", bad("entry %s lies behind a loop of symbolic links; pack the archive again", quote(name))
			}
			rest = text + "/" + rest
		default:
			return "", bad("entry %s lies below %s, which is a file; pack the archive again", quote(name), quote(next))
		}
	}
	return dir, nil
}

// enter returns the S_IFMT kind of what is at name, having made a directory there if there was nothing.
func (t *tree) enter(name string) (uint32, error) {
	if _, known := t.dirs[name]; known {
		return unix.S_IFDIR, nil
	}
	if err := t.crew.settle(name); err != nil {
		return 0, err
	}
	stat, err := t.disk.lstat(name)
	if errors.Is(err, unix.ENOENT) {
		return unix.S_IFDIR, t.makeDir(name)
	}
	if err != nil {
		return 0, diskError(name, err)
	}
	kind := stat.Mode & unix.S_IFMT
	if kind == unix.S_IFDIR {
		t.remember(name, time.Unix(stat.Mtim.Unix()))
	}
	return kind, nil
}

func (t *tree) makeDir(name string) error {
	if err := t.budget.spendInode(name); err != nil {
		return err
	}
	if err := t.budget.spend(content.BlockSize); err != nil {
		return err
	}
	if err := t.disk.mkdir(name); err != nil {
		return diskError(name, err)
	}
	t.remember(name, time.Time{})
	return nil
}

func (t *tree) remember(dir string, mtime time.Time) {
	t.dirs[dir] = mtime
	t.dirsBytes += len(dir) + mapEntryBytes
}

// sealDirs gives the remembered directories their modes and mtimes, and forgets them.
// If one is entered again, its mtime is read back from the disk.
func (t *tree) sealDirs() error {
	if err := t.crew.drain(); err != nil {
		return err
	}
	for dir, mtime := range t.dirs {
		if err := t.disk.sealDir(dir, mtime); err != nil {
			return diskError(dir, err)
		}
	}
	t.dirs = map[string]time.Time{".": t.dirs["."]}
	t.dirsBytes = 0
	return nil
}
