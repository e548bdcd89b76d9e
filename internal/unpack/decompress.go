package unpack

import (
	"bufio"
	"compress/bzip2"
	"context"
	"errors"
	"io"

	"github.com/jobcache/jobcache/internal/unpack/inflate"
)

// decompress returns the tar inside packed, which reads src from its start.
func decompress(ctx context.Context, form format, packed *bufio.Reader, src Input, memory *windowClaim) (io.ReadCloser, error) {
	switch form {
	case gzipFormat:
		return inflate.NewGzipReader(packed), nil
	case zstdFormat:
		return newZstdReader(ctx, packed, src, memory)
	case xzFormat:
		return newXzReader(ctx, packed, src, memory)
	case bzip2Format:
		return io.NopCloser(paddedBzip2{bzip2.NewReader(packed)}), nil
	default:
		return io.NopCloser(packed), nil
	}
}

// paddedBzip2 ignores what follows the last stream, as bzip2 does. bsdtar pads what it writes to a pipe.
type paddedBzip2 struct{ io.Reader }

func (r paddedBzip2) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if errors.Is(err, bzip2.StructuralError("bad magic value in continuation file")) {
		err = io.EOF
	}
	return n, err
}
