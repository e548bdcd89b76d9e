package unpack

import (
	"errors"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/spill"
)

// origins remembers the name that each path had in the archive, before it was stripped or decoded.
type origins struct {
	// Most archives have one top folder and names that need no decoding, so each origin is firstPrefix and the path.
	// Nothing is stored until one is not, which sets mixed.
	firstPrefix string
	mixed       bool
	names       *spill.Map
}

func newOrigins(dir string, reserved *reservation) *origins {
	files := spill.Unnamed(dir)
	files.Growing = func(total int64) error { return reserved.useBytes(total - files.Used()) }
	return &origins{names: files.NewMap()}
}

// needed reports whether a path's origin must be stored.
func (o *origins) needed(name, origin string) bool {
	o.mixed = o.mixed || origin != o.firstPrefix+name
	return o.mixed
}

func (o *origins) set(name, origin string) error {
	if !o.needed(name, origin) {
		return nil
	}
	return o.names.Put(name, []byte(origin))
}

func (o *origins) get(name string) (string, error) {
	origin, found, err := o.names.Get(name)
	if !found {
		return o.firstPrefix + name, err
	}
	return string(origin), err
}

// checkCollision refuses an entry that would replace one of another name. Directories are merged instead.
func (t *tree) checkCollision(name string, e entry) (skip bool, err error) {
	origin := originOf(t.prefix+name, e)
	if !t.origins.needed(name, origin) {
		return false, nil
	}
	kind, _, err := t.disk.lstat(name)
	if errors.Is(err, unix.ENOENT) {
		return false, t.origins.set(name, origin)
	}
	if err != nil || kind == unix.S_IFDIR && e.kind == kindDir {
		return false, diskError(name, err)
	}
	earlier, err := t.origins.get(name)
	// A directory may hold files of other origins, so not even its own name replaces it.
	if err != nil || earlier == origin && kind != unix.S_IFDIR {
		return false, err
	}
	// macOS leaves such files in every folder, and no job misses one.
	if base := path.Base(name); base == ".DS_Store" || strings.HasPrefix(base, "._") {
		return true, nil
	}
	return false, t.collision("entries %s and %s would be unpacked to the same path", earlier, originOf(e.name, e))
}

// belowFile explains a path that leads through a regular file.
func (t *tree) belowFile(name, file string) error {
	origin, err := t.origins.get(file)
	if err != nil {
		return err
	}
	return t.collision("entry %s lies below %s, which is a file", t.prefix+name, origin)
}

// collision returns an error whose format names two origins.
func (t *tree) collision(format, first, second string) error {
	remedy := "; rename one of them"
	if t.strip > 0 {
		remedy += ", or lower stripComponents"
	}
	return badArchive(format+remedy, quoteOrigin(first), quoteOrigin(second))
}

// originOf joins a name and the entry's raw name, if it has one, with a byte that no name has.
func originOf(name string, e entry) string {
	if e.rawName == "" {
		return name
	}
	return name + "\x00" + e.rawName
}

func quoteOrigin(origin string) string {
	if name, rawName, decoded := strings.Cut(origin, "\x00"); decoded {
		return quote(name) + " (stored as " + quote(rawName) + ")"
	}
	return quote(origin)
}
