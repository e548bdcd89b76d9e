package source

import (
	"bytes"
	"context"
	"io"
)

// ordinaryAnswer is more than a page of 1,000 ordinary keys.
const ordinaryAnswer = 2 << 20

// largeAnswers is a semaphore, so that servers with huge pages cannot together exhaust the process's memory.
var largeAnswers = make(chan struct{}, 2)

// DecodeAnswer reads up to limit bytes of an API's answer, and passes them to decode.
func DecodeAnswer(ctx context.Context, body io.Reader, limit int64, decode func([]byte) error) error {
	var answer bytes.Buffer
	length, err := answer.ReadFrom(io.LimitReader(body, min(limit, ordinaryAnswer)))
	if err == nil && length == ordinaryAnswer {
		select {
		case largeAnswers <- struct{}{}:
			defer func() { <-largeAnswers }()
			_, err = answer.ReadFrom(io.LimitReader(body, limit-length))
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if err != nil {
		return TransportFault(err)
	}
	return decode(answer.Bytes())
}
