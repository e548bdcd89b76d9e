// Package spill has containers that move from memory to a temporary file as they grow.
package spill

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"
)

const filePattern = "jobcache-spill-*"

// ErrFull means that a Dir's files have reached its limit.
var ErrFull = errors.New("the space for temporary files is used up")

// Dir is where containers put their files. With a nil Dir they stay in memory.
type Dir struct {
	// Reclaim, if set, is called when the limit is reached. It should close a container and return true, or return
	// false if it has none to close.
	Reclaim func() bool
	// Growing, if set, is called with the total size that the files are about to have. An error refuses the write.
	Growing func(total int64) error

	create func() (*os.File, error)
	// named is true if the files have names, and so must be removed when they are closed.
	named bool
	// limit is 0 for none.
	limit int64
	used  atomic.Int64
}

// NewDir returns a Dir whose files take at most limit bytes. The files have names, so that kubelet counts them towards
// this pod's disk usage. It removes any that an earlier process left behind.
func NewDir(path string, limit int64) *Dir {
	stale, _ := fs.Glob(os.DirFS(path), filePattern) // The pattern is valid.
	for _, name := range stale {
		_ = os.Remove(filepath.Join(path, name)) // This fails for another user's file.
	}
	create := func() (*os.File, error) { return os.CreateTemp(path, filePattern) }
	return &Dir{create: create, named: true, limit: limit}
}

// Used is the size of all files that are open.
func (d *Dir) Used() int64 { return d.used.Load() }

func (d *Dir) reserve(bytes int64) error {
	if d.Growing != nil {
		if err := d.Growing(d.used.Load() + bytes); err != nil {
			return err
		}
	}
	for used := d.used.Add(bytes); d.limit > 0 && used > d.limit; used = d.used.Load() {
		if d.Reclaim == nil || !d.Reclaim() {
			d.used.Add(-bytes)
			return ErrFull
		}
	}
	return nil
}
