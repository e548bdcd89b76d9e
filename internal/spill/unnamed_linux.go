package spill

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Unnamed returns a Dir with no limit on path's filesystem. Its files have no names, so a crash leaves none behind.
func Unnamed(path string) *Dir {
	return &Dir{create: func() (*os.File, error) { return CreateUnnamed(path) }}
}

// CreateUnnamed returns a new file with no name on path's filesystem.
func CreateUnnamed(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if errors.Is(err, unix.EOPNOTSUPP) {
		if file, err = os.CreateTemp(path, filePattern); err == nil {
			err = os.Remove(file.Name())
		}
	}
	return file, err
}
