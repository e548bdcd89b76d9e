package manifest

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"path/filepath"
	"sync"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/content"
)

// RecordsFile is in an entry's meta directory. It is JSON lines: a header, and then a Record for each blob that has
// been fetched, in no order. Unlike the manifest, it grows during a fill and says which version each blob is.
const RecordsFile = "blobs.jsonl"

type header struct {
	Version   int   `json:"version"`
	PieceSize int64 `json:"pieceSize"`
}

var currentHeader = header{Version: 1, PieceSize: blob.PieceSize}

// Record is a blob, with the size and the hashes of the bytes that came.
type Record struct {
	content.Blob
	Pieces []blob.Hash `json:"pieces,omitempty"`
}

// Hashes returns the record's.
func (r Record) Hashes() blob.Hashes { return blob.Hashes{Size: r.Size, Pieces: r.Pieces} }

// RecordWriter is safe for concurrent use.
type RecordWriter struct {
	mu     sync.Mutex
	file   *os.File
	buffer *bufio.Writer
}

// CreateRecords begins the records in metaDir anew.
func CreateRecords(metaDir string) (*RecordWriter, error) {
	file, err := os.OpenFile(filepath.Join(metaDir, RecordsFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	w := &RecordWriter{file: file, buffer: bufio.NewWriter(file)}
	_ = json.NewEncoder(w.buffer).Encode(currentHeader) // It only fills the buffer.
	return w, nil
}

// Add records a blob.
func (w *RecordWriter) Add(fetched content.Blob, hashes blob.Hashes) error {
	fetched.Size = hashes.Size
	w.mu.Lock()
	defer w.mu.Unlock()
	err := json.NewEncoder(w.buffer).Encode(Record{Blob: fetched, Pieces: hashes.Pieces})
	if err == nil && len(hashes.Pieces) > 1 {
		return w.buffer.Flush() // If the process dies, only small files are fetched again.
	}
	return err
}

// Close writes what is still buffered.
func (w *RecordWriter) Close() error { return errors.Join(w.buffer.Flush(), w.file.Close()) }

// ReadRecords yields as many records as can be read. They only save work, so a missing or torn file is no error.
func ReadRecords(path string) iter.Seq[Record] {
	return func(yield func(Record) bool) {
		for record, err := range readLines[Record](path) {
			if err != nil || !yield(record) {
				return
			}
		}
	}
}

// readLines yields the lines after a file's header, and ends after an error.
func readLines[Line any](path string) iter.Seq2[Line, error] {
	return func(yield func(Line, error) bool) {
		var none Line
		file, err := os.Open(path)
		if err != nil {
			yield(none, err)
			return
		}
		defer file.Close()
		decoder := json.NewDecoder(bufio.NewReader(file))
		var found header
		if decoder.Decode(&found) != nil || found != currentHeader {
			yield(none, fmt.Errorf("%s has an unknown format", filepath.Base(path)))
			return
		}
		for {
			var line Line
			if err := decoder.Decode(&line); errors.Is(err, io.EOF) || !yield(line, err) || err != nil {
				return
			}
		}
	}
}
