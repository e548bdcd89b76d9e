package source

import (
	"bytes"
	"context"
	"io"
)

// smallResponseBytes is enough for a listing of 1,000 ordinary keys.
const smallResponseBytes = 2 << 20

// largeResponses is a semaphore, so that servers with huge pages cannot together exhaust the process's memory.
var largeResponses = make(chan struct{}, 2)

// DecodeResponse reads up to limit bytes of an API response, and passes them to decode.
func DecodeResponse(ctx context.Context, body io.Reader, limit int64, decode func([]byte) error) error {
	var response bytes.Buffer
	length, err := response.ReadFrom(io.LimitReader(body, min(limit, smallResponseBytes)))
	if err == nil && length == smallResponseBytes {
		select {
		case largeResponses <- struct{}{}:
			defer func() { <-largeResponses }()
			_, err = response.ReadFrom(io.LimitReader(body, limit-length))
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if err != nil {
		return TransportFault(err)
	}
	return decode(response.Bytes())
}
