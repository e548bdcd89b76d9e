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

	"github.com/jobcache/jobcache/internal/content"
)

const (
	journalVersion = 1
	indexSize      = 4
	recordSize     = indexSize + len(Hash{})
)

// journal is a line that names its version and the blob, then for each finished piece a big-endian index
// and the hash. It is never flushed, since a piece counts only if the file still hashes to it.
// A nil journal notes nothing.
type journal struct{ file *os.File }

// resume opens the journal at path, and fills in the hashes of the pieces that data already holds.
func resume(ctx context.Context, path string, blob content.Blob, data io.ReaderAt, pieces Pieces) (*journal, error) {
	header := fmt.Appendf(nil, "jobcache-journal %d %s\n", journalVersion, content.KeyOf(blob.Path, blob.Version, blob.Digest, strconv.FormatInt(blob.Size, 10)))
	old, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	kept := header
	if records, ok := bytes.CutPrefix(old, header); ok {
		for record := range slices.Chunk(records[:len(records)-len(records)%recordSize], recordSize) {
			index, hash := int64(binary.BigEndian.Uint32(record)), Hash(record[indexSize:])
			if index >= int64(len(pieces)) || pieces[index] != (Hash{}) {
				continue
			}
			found, err := HashPieces(ctx, io.NewSectionReader(data, index*PieceSize, min(PieceSize, blob.Size-index*PieceSize)))
			if err != nil {
				return nil, err
			}
			if slices.Equal(found, Pieces{hash}) {
				pieces[index] = hash
				kept = append(kept, record...)
			}
		}
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	if _, err := file.Write(kept); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &journal{file: file}, nil
}

// add notes consecutive pieces. It is safe for concurrent use.
func (j *journal) add(first int, hashes Pieces) error {
	if j == nil {
		return nil
	}
	records := make([]byte, 0, len(hashes)*recordSize)
	for i, hash := range hashes {
		records = append(binary.BigEndian.AppendUint32(records, uint32(first+i)), hash[:]...)
	}
	_, err := j.file.Write(records)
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
