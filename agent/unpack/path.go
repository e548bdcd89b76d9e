package unpack

import (
	"errors"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
)

// maxLinkHops is the kernel's own limit.
const maxLinkHops = 40

// splitName splits an entry's name into the prefix that is stripped and a clean path below the top, which is ".".
// The path is empty if nothing is left. As in tar, a leading "./" counts as a component.
func splitName(name string, strip int) (prefix, rest string, err error) {
	if strings.ContainsRune(name, 0) {
		return "", "", badArchive("entry %s has a NUL byte in its name; pack the archive again", quote(name))
	}
	if strings.Contains(name, "..") && slices.Contains(strings.Split(name, "/"), "..") {
		return "", "", outside(name)
	}
	rest = strings.TrimLeft(name, "/")
	for range strip {
		element, after, _ := strings.Cut(rest, "/")
		prefix, rest = prefix+element+"/", strings.TrimLeft(after, "/")
		// macOS keeps metadata in __MACOSX, which mirrors the top folder. Stripping would mix it into the real files.
		if rest == "" || element == "__MACOSX" {
			return "", "", nil
		}
	}
	rest = path.Clean(rest)
	if len(rest) >= unix.PathMax {
		return "", "", nameTooLong(name)
	}
	return prefix, rest, nil
}

// resolve follows the links among a path's directories, and makes the directories that are missing.
// It waits until any file at the resulting path is written.
func (t *tree) resolve(name string) (string, error) {
	if _, known := t.dirs[path.Dir(name)]; !known {
		dir, err := t.walk(name)
		if err != nil {
			return "", err
		}
		name = path.Join(dir, path.Base(name))
	}
	return name, t.writers.waitFor(name)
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
			text, err := t.disk.root.Readlink(next)
			if err != nil {
				return "", diskError(name, err)
			}
			if path.IsAbs(text) {
				return "", outside(name)
			}
			if hops++; hops > maxLinkHops {
				return "", badArchive("entry %s lies behind a loop of symbolic links; pack the archive again", quote(name))
			}
			rest = text + "/" + rest
		default:
			return "", t.belowFile(name, next)
		}
	}
	return dir, nil
}

// enter returns the S_IFMT kind of what is at name, having made a directory there if there was nothing.
func (t *tree) enter(name string) (uint32, error) {
	if _, known := t.dirs[name]; known {
		return unix.S_IFDIR, nil
	}
	if err := t.writers.waitFor(name); err != nil {
		return 0, err
	}
	kind, mtime, err := t.disk.lstat(name)
	if errors.Is(err, unix.ENOENT) {
		return unix.S_IFDIR, t.makeDir(name)
	}
	if kind == unix.S_IFDIR {
		t.remember(name, mtime)
	}
	return kind, diskError(name, err)
}

func (t *tree) makeDir(name string) error {
	if err := t.reserved.useInode(name, content.BlockSize); err != nil {
		return err
	}
	if err := t.disk.mkdir(name); err != nil {
		return diskError(name, err)
	}
	t.remember(name, time.Time{})
	return t.origins.set(name, t.prefix+name)
}

func (t *tree) remember(dir string, mtime time.Time) {
	t.dirs[dir] = mtime
	t.dirsBytes += len(dir) + mapEntryBytes
}

// finishDirs gives the remembered directories their modes and mtimes, and forgets them.
// If one is entered again, its mtime is read back from the disk.
func (t *tree) finishDirs() error {
	if err := t.writers.flush(); err != nil {
		return err
	}
	for dir, mtime := range t.dirs {
		if err := t.disk.finishDir(dir, mtime); err != nil {
			return diskError(dir, err)
		}
	}
	t.dirs = map[string]time.Time{".": t.dirs["."]}
	t.dirsBytes = 0
	return nil
}
