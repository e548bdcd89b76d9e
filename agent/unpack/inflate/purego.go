//go:build !isal

package inflate

import (
	"bufio"
	"io"

	"github.com/klauspost/compress/flate"
)

// Reader decodes raw Deflate streams, one after another.
type Reader struct{ stream io.ReadCloser }

// NewReader returns a Reader that must be Reset before it is read.
func NewReader() *Reader {
	return &Reader{flate.NewReader(nil)}
}

// Reset starts on the stream that src gives next. At its end, src is at the byte that follows it.
func (r *Reader) Reset(src *bufio.Reader) {
	_ = r.stream.(flate.Resetter).Reset(src, nil) // This never fails.
}

func (r *Reader) Read(p []byte) (int, error) { return r.stream.Read(p) }
