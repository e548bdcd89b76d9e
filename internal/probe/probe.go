// Package probe is what runs in the pods of `kubectl jobcache doctor --live`: a server of made-up items, and a reader
// that checks them. Both make an item's bytes from its seed and its name, so they share no data.
package probe

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"math/rand/v2"
	"net/http"
	"testing/fstest"
	"time"
)

// The items' names.
const (
	File     = "file"
	Archive  = "archive"
	Streamed = "streamed"
	OnDemand = "on-demand"
)

const (
	// Port is where the server listens.
	Port = 8080
	// NotStreamed is the reader's finding for a Streaming item that was whole before its pod started.
	NotStreamed = "its bytes are right, but its pod had to wait for them"

	size = 2 << 20
	// member is the archive's one file.
	member = "directory/file"
	// streamPause keeps the streamed item unfinished until its volume is mounted.
	streamPause = 8 * time.Second
)

func contents(seed, name string) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(sha256.Sum256([]byte(seed + "/" + name))).Read(data)
	return data
}

// Handler serves each item at /SEED/NAME.
func Handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{seed}/{name}", func(w http.ResponseWriter, r *http.Request) {
		name := r.PathValue("name")
		data := contents(r.PathValue("seed"), name)
		if name == Archive {
			var err error
			if data, err = pack(data); err != nil {
				http.Error(w, err.Error(), http.StatusInternalServerError)
				return
			}
		}
		w.Header().Set("ETag", `"1"`)
		w.Header().Set("Content-Type", "application/octet-stream")
		http.ServeContent(w, r, "", time.Time{}, &body{Reader: bytes.NewReader(data), pauses: name == Streamed})
	})
	return mux
}

func pack(data []byte) ([]byte, error) {
	var packed bytes.Buffer
	compressor := gzip.NewWriter(&packed)
	archive := tar.NewWriter(compressor)
	err := errors.Join(archive.AddFS(fstest.MapFS{member: {Data: data, Mode: 0o755}}), archive.Close(), compressor.Close())
	return packed.Bytes(), err
}

// body may pause before its last bytes.
type body struct {
	*bytes.Reader
	pauses bool
}

func (b *body) Read(p []byte) (int, error) {
	if b.pauses && b.Len() <= len(p) {
		b.pauses = false
		time.Sleep(streamPause)
	}
	return b.Reader.Read(p)
}
