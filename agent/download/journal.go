package download

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strconv"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/content"
)

const (
	journalVersion = 1
	indexSize      = 4
	recordSize     = indexSize + len(blob.Hash{})
)

// journal is a line that names its version and the blob, and then a big-endian index and the hash for each complete piece.
// It is never flushed, since a piece counts only if the file still has its hash. A nil journal notes nothing.
type journal struct{ file *os.File }

// resume opens the journal at path, and marks as complete the pieces that the file already holds.
func resume(ctx context.Context, path string, pinned content.Blob, into *blob.Blob) (*journal, error) {
	identity := content.KeyOf(pinned.Path, pinned.Version, pinned.Digest, strconv.FormatInt(pinned.Size, 10))
	kept := fmt.Appendf(nil, "jobcache-journal %d %s\n", journalVersion, identity)
	old, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	records, sameBlob := bytes.CutPrefix(old, kept)
	for ; sameBlob && len(records) >= recordSize; records = records[recordSize:] {
		index, hash := int(binary.BigEndian.Uint32(records)), blob.Hash(records[indexSize:])
		offset, length := blob.PieceRange(pinned.Size, index)
		found, err := blob.HashAll(ctx, io.NewSectionReader(into.File, offset, max(length, 0)))
		if err != nil {
			return nil, err
		}
		if found.Size == length && slices.Equal(found.Pieces, []blob.Hash{hash}) {
			_ = into.Set(index, blob.Piece{Length: length, Hash: hash}) // There is no journal to fail yet.
			kept = append(kept, records[:recordSize]...)
		}
	}
	if err := os.WriteFile(path, kept, 0o600); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	return &journal{file: file}, err
}

// add notes a piece. It is safe for concurrent use.
func (j *journal) add(index int, hash blob.Hash) error {
	if j == nil {
		return nil
	}
	_, err := j.file.Write(append(binary.BigEndian.AppendUint32(nil, uint32(index)), hash[:]...))
	return err
}

func (j *journal) close(discard bool) error {
	if j == nil {
		return nil
	}
	if discard {
		return errors.Join(j.file.Close(), os.Remove(j.file.Name()))
	}
	return j.file.Close()
}
