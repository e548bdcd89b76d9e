package download

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/blob"
)

// preallocate keeps a file contiguous though it is written in many places, and finds a full disk at once.
func preallocate(file *os.File, size int64) error {
	if size < blob.PieceSize {
		return nil
	}
	for {
		switch err := unix.Fallocate(int(file.Fd()), 0, 0, size); {
		case err == nil, errors.Is(err, unix.EOPNOTSUPP):
			return nil
		case !errors.Is(err, unix.EINTR):
			return &os.PathError{Op: "fallocate", Path: file.Name(), Err: err}
		}
	}
}

// startWriteBack lets the disk work during the download. It is only a hint: the flush reports any failure.
func startWriteBack(file *os.File, piece int) {
	_ = unix.SyncFileRange(int(file.Fd()), int64(piece)*blob.PieceSize, blob.PieceSize, unix.SYNC_FILE_RANGE_WRITE)
}

// trim drops what an earlier try, or a size that was only a hint, left beyond the end.
func trim(file *os.File, size int64) error {
	info, err := file.Stat()
	if err != nil || info.Size() == size {
		return err
	}
	return file.Truncate(size)
}
