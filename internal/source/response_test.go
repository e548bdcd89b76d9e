package source

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestOnlyHugeAnswersWaitForEachOther(t *testing.T) {
	decode := func(ctx context.Context, size int, then func()) error {
		return DecodeResponse(ctx, bytes.NewReader(make([]byte, size)), 2*smallResponseBytes, func(answer []byte) error {
			assert.Len(t, answer, size)
			then()
			return nil
		})
	}
	const huge = smallResponseBytes + 1
	assert.NoError(t, decode(t.Context(), huge, func() {
		assert.NoError(t, decode(t.Context(), huge, func() {
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
			defer cancel()
			assert.Error(t, decode(ctx, huge, func() {}))
			assert.NoError(t, decode(ctx, smallResponseBytes-1, func() {}))
		}))
	}))
	assert.NoError(t, decode(t.Context(), huge, func() {}))
}
