package origin

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
)

func TestAPausedDownloadHoldsNoneOfTheNodesConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var paused atomic.Bool
		paused.Store(true)
		o := (&server{}).origin()
		o.config.MustPause = paused.Load
		var reads sync.WaitGroup
		for range 4 {
			reads.Go(func() {
				_, err := read(t, o, whole)
				assert.NoError(t, err)
			})
		}
		synctest.Wait()
		assert.Zero(t, o.limiter.Open())
		paused.Store(false)
		reads.Wait()
	})
}
