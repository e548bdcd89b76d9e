package fill

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/test/fixed"
)

// rationed is a bucket that serves only so many requests until it is released.
type rationed struct {
	*bucket
	left     atomic.Int64
	released chan struct{}
}

func (r *rationed) Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	if r.left.Add(-1) < 0 {
		<-r.released
	}
	return r.bucket.Open(ctx, blob, offset, length)
}

func TestAFileThatAReaderWaitsForComesFirst(t *testing.T) {
	const count = 1000
	from := &rationed{bucket: newBucket(t), released: make(chan struct{})}
	from.left.Store(count * 9 / 10)
	for i := range count {
		from.add(content.Blob{Path: fmt.Sprintf("%04d", i)}, fmt.Append(nil, "row ", i))
	}
	config, last := fixed.Config(from), File{from.blobs[count-1], count - 1}
	l := newLayout(newStage(t), aDir, config.Budget, func(stage.Stage, time.Duration) {})
	l.downloader.Origin = origin.New(config)
	read := func() (string, error) {
		file, err := l.progress.Open(t.Context(), last, 0, last.Size)
		if err != nil {
			return "", err
		}
		defer file.Close()
		data, err := io.ReadAll(file)
		return string(data), err
	}
	go func() {
		defer close(from.released)
		got, err := read()
		assert.NoError(t, err)
		assert.Equal(t, "row 999", got)
	}()
	require.Eventually(t, func() bool { return l.progress.waiting.Load() == 1 }, time.Minute, time.Millisecond)
	_, err := l.run(t.Context(), listing.Of(from.blobs...))
	require.NoError(t, err)

	l.progress.change(func() { l.progress.ended = true })
	_, err = read()
	require.NoError(t, err, "a whole file can be read between tries")
	l.progress.outdate()
	_, err = read()
	require.ErrorIs(t, err, ErrTryEnded)
}
