package localize

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/internal/fault"
)

func TestNoSpaceIsReportedOnlyIfItLasts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, noSpace := &wait{began: time.Now()}, fault.New(fault.NoSpace, "no room")
		_, tell := w.judge(noSpace)
		assert.False(t, tell)
		time.Sleep(noSpaceTolerance)
		_, tell = w.judge(noSpace)
		assert.True(t, tell)
	})
}
