package fill

import (
	"bufio"
	"encoding/json"
	"errors"
	"iter"
	"os"
	"path/filepath"
	"sync"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
)

// The listing in MetaDir is JSON lines: a listingHeader, then a record for each finished blob, in no order.
// A file or an archive has one record, with no path. A layer has one only if its packed bytes were kept for peers.
const (
	listingName    = "blobs.jsonl"
	listingVersion = 1
)

type listingHeader struct {
	Version   int   `json:"version"`
	PieceSize int64 `json:"pieceSize"`
}

var currentHeader = listingHeader{Version: listingVersion, PieceSize: download.PieceSize}

// record is a blob, with the size and the hashes of the bytes that came.
type record struct {
	content.Blob
	Pieces download.Pieces `json:"pieces,omitempty"`
}

// listingWriter is safe for concurrent use.
type listingWriter struct {
	mu      sync.Mutex
	file    *os.File
	buffer  *bufio.Writer
	encoder *json.Encoder
}

func createListing(metaDir string) (*listingWriter, error) {
	file, err := os.OpenFile(filepath.Join(metaDir, listingName), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	w := &listingWriter{file: file, buffer: bufio.NewWriter(file)}
	w.encoder = json.NewEncoder(w.buffer)
	if err := w.encoder.Encode(currentHeader); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return w, nil
}

func (w *listingWriter) add(blob content.Blob, result download.Result) error {
	blob.Size = result.Size
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.encoder.Encode(record{Blob: blob, Pieces: result.Pieces}); err != nil {
		return err
	}
	if len(result.Pieces) > 1 {
		return w.buffer.Flush() // Should the process die, only small files are fetched again.
	}
	return nil
}

func (w *listingWriter) close() error { return errors.Join(w.buffer.Flush(), w.file.Close()) }

// readListing yields as many records as can be read. A listing only saves fetching, so one that is
// missing, torn or of another version is no error.
func readListing(path string) iter.Seq[record] {
	return func(yield func(record) bool) {
		file, err := os.Open(path)
		if err != nil {
			return
		}
		defer file.Close()
		decoder := json.NewDecoder(bufio.NewReader(file))
		var header listingHeader
		if decoder.Decode(&header) != nil || header != currentHeader {
			return
		}
		for {
			var next record
			if decoder.Decode(&next) != nil || !yield(next) {
				return
			}
		}
	}
}
