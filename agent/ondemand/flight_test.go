package ondemand

import (
	"context"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/metrics"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
)

type rows struct{ source.Source }

func (rows) Open(context.Context, content.Blob, int64, int64) (io.ReadCloser, error) {
	return io.NopCloser(strings.NewReader("rows")), nil
}

// The service has no store, so a page that went on to it would panic.
func TestAPageDoesNotQueueForADiskThatIsFarBehind(t *testing.T) {
	v := (&Service{Patience: time.Minute, Metrics: &metrics.Metrics{}}).newView(viewState{}).view
	v.origin.current = &login{Source: rows{}, checked: time.Now()}
	v.flights.unstored.Store(maxUnstored)
	f := v.demand(&node{blob: &content.Blob{Size: 4}}, 0)
	<-f.done
	assert.Equal(t, "rows", string(f.data))
	require.Eventually(t, func() bool { return v.flights.find(f.id) == nil }, time.Minute, 50*time.Millisecond)
	assert.EqualValues(t, maxUnstored, v.flights.unstored.Load())
}
