package manifest

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/jobcache/jobcache/agent/blob"
)

// ErrMismatch means that an entry differs from its manifest in more than the bytes of its files.
var ErrMismatch = errors.New("the entry does not match its manifest")

// Damage is a file whose bytes are not those that the manifest lists.
type Damage struct {
	Member
	// Bad has the indexes of the pieces that differ, or cannot be read. It is empty if the file is only too long.
	Bad []int
}

// Check reads all of a tree, and returns its damaged files. digest, if set, is that of the manifest in metaDir.
func Check(ctx context.Context, tree Tree, metaDir, digest string) (damaged []Damage, err error) {
	if err := checkDigest(metaDir, digest); err != nil {
		return nil, err
	}
	next, stop := iter.Pull2(Read(metaDir))
	defer stop()
	err = tree.walk(ctx, func(f found) error {
		want, err, _ := next()
		for want.Type == Packed {
			want, err, _ = next()
		}
		switch {
		case err != nil:
			return err
		case want.Type == HardLink && f.Type == Regular && f.Path == want.Path:
			return nil // Its bytes are checked under its first name.
		case f.Type != want.Type || f.Path != want.Path || f.Target != want.Target:
			return fmt.Errorf("%w: a file is missing, added or replaced at %.300q", ErrMismatch, f.Path)
		case f.Type != Regular:
			return nil
		}
		got, err := tree.Hash(ctx, f.dir, f.info.Name())
		if err != nil && !IsDiskDamage(err) {
			return err
		}
		var bad []int
		for index, hash := range want.Pieces {
			if index >= len(got.Pieces) || got.Pieces[index] != hash {
				bad = append(bad, index)
			}
		}
		if len(bad) > 0 || got.Size != want.Size {
			damaged = append(damaged, Damage{Member: want, Bad: bad})
		}
		return nil
	})
	if missing, _, more := next(); err == nil && more {
		err = fmt.Errorf("%w: %.300q is missing", ErrMismatch, missing.Path)
	}
	return damaged, err
}

// IsDiskDamage reports whether an error says that the disk has lost data, or that the filesystem is corrupt.
func IsDiskDamage(err error) bool {
	return errors.Is(err, syscall.EIO) || errors.Is(err, syscall.EBADMSG) || errors.Is(err, syscall.EUCLEAN)
}

// NeverChecked is the last check of an entry that is due for one at once.
var NeverChecked = time.Unix(1, 0)

// LastCheck returns when an entry's bytes were last known to be right. That is kept as the manifest's time.
func LastCheck(metaDir string) time.Time {
	info, err := os.Lstat(filepath.Join(metaDir, File))
	if err != nil {
		return NeverChecked
	}
	return info.ModTime()
}

// SetLastCheck sets what LastCheck returns. A zero time changes nothing.
func SetLastCheck(metaDir string, at time.Time) error {
	return os.Chtimes(filepath.Join(metaDir, File), time.Time{}, at)
}

func checkDigest(metaDir, digest string) error {
	file, err := os.Open(filepath.Join(metaDir, File))
	if err != nil {
		return err
	}
	defer file.Close()
	hash := sha256.New()
	if _, err := io.Copy(hash, file); err != nil {
		return err
	}
	if digest != "" && digestOf(hash) != digest {
		return fmt.Errorf("%w: the manifest itself has changed", ErrMismatch)
	}
	return nil
}

// open opens the damaged file's namesake in an entry's data.
func (d Damage) open(dataPath string, flag int) (*os.File, error) {
	parent, err := os.OpenRoot(filepath.Dir(dataPath))
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	return parent.OpenFile(filepath.Join(filepath.Base(dataPath), string(d.Path)), flag, 0)
}

// Shared reports whether two entries have the damaged file in common, as the versions of a directory may.
func (d Damage) Shared(dataPath, otherPath string) bool {
	stat := func(path string) fs.FileInfo {
		file, err := d.open(path, os.O_RDONLY)
		if err != nil {
			return nil
		}
		defer file.Close()
		info, _ := file.Stat() // SameFile is false for nil.
		return info
	}
	return os.SameFile(stat(dataPath), stat(otherPath))
}

// Overwrite replaces each bad piece by the bytes that get returns, and flushes the file. It keeps the file's time.
func (d Damage) Overwrite(dataPath string, get func(index int, want blob.Piece) ([]byte, error)) error {
	file, err := d.open(dataPath, os.O_WRONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	for _, index := range d.Bad {
		offset, length := blob.PieceRange(d.Size, index)
		data, err := get(index, blob.Piece{Length: length, Hash: d.Pieces[index]})
		if err == nil {
			_, err = file.WriteAt(data, offset)
		}
		if err != nil {
			return err
		}
	}
	modified := syscall.NsecToTimeval(info.ModTime().UnixNano())
	times := []syscall.Timeval{modified, modified}
	return errors.Join(file.Truncate(d.Size), syscall.Futimes(int(file.Fd()), times), file.Sync())
}

// CopyFrom overwrites the bad pieces with those of another copy of the entry.
func (d Damage) CopyFrom(goodPath, dataPath string) error {
	good, err := d.open(goodPath, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer good.Close()
	return d.Overwrite(dataPath, func(index int, want blob.Piece) ([]byte, error) {
		data := make([]byte, want.Length)
		_, err := good.ReadAt(data, int64(index)*blob.PieceSize)
		var hasher blob.Hasher
		if _, _ = hasher.Write(data); err == nil && hasher.Sum() != want.Hash {
			err = ErrMismatch
		}
		return data, err
	})
}
