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

// The receipts in MetaDir are JSON lines: a receiptsHeader, then one for each finished blob, in no order.
// A file or an archive has one, with no path. A layer has one only if its packed bytes were kept for peers.
const (
	receiptsName    = "blobs.jsonl"
	receiptsVersion = 1
)

type receiptsHeader struct {
	Version   int   `json:"version"`
	PieceSize int64 `json:"pieceSize"`
}

var currentHeader = receiptsHeader{Version: receiptsVersion, PieceSize: download.PieceSize}

// record is a blob, with the size and the hashes of the bytes that came.
type receipt struct {
	content.Blob
	Pieces download.Pieces `json:"pieces,omitempty"`
}

// receiptWriter is safe for concurrent use.
type receiptWriter struct {
	mu      sync.Mutex
	file    *os.File
	buffer  *bufio.Writer
	encoder *json.Encoder
}

func createReceipts(metaDir string) (*receiptWriter, error) {
	file, err := os.OpenFile(filepath.Join(metaDir, receiptsName), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	w := &receiptWriter{file: file, buffer: bufio.NewWriter(file)}
	w.encoder = json.NewEncoder(w.buffer)
	if err := w.encoder.Encode(currentHeader); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return w, nil
}

func (w *receiptWriter) add(blob content.Blob, result download.Result) error {
	blob.Size = result.Size
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.encoder.Encode(receipt{Blob: blob, Pieces: result.Pieces}); err != nil {
		return err
	}
	if len(result.Pieces) > 1 {
		return w.buffer.Flush() // Should the process die, only small files are fetched again.
	}
	return nil
}

func (w *receiptWriter) close() error { return errors.Join(w.buffer.Flush(), w.file.Close()) }

// readReceipts yields as many as can be read. They only save fetching, so a file that is
// missing, torn or of another version is no error.
func readReceipts(path string) iter.Seq[receipt] {
	return func(yield func(receipt) bool) {
		file, err := os.Open(path)
		if err != nil {
			return
		}
		defer file.Close()
		decoder := json.NewDecoder(bufio.NewReader(file))
		var header receiptsHeader
		if decoder.Decode(&header) != nil || header != currentHeader {
			return
		}
		for {
			var next receipt
			if decoder.Decode(&next) != nil || !yield(next) {
				return
			}
		}
	}
}
