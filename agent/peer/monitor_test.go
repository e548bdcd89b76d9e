package peer

import (
	"cmp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestWhenAPeerIsLeft(t *testing.T) {
	const fast = 100 << 20
	for name, c := range map[string]struct {
		sample sample
		after  time.Duration
		cause  error
	}{
		"it is fast":                      {sample: sample{rate: fast, nodeRate: fast}},
		"it has the bytes, and is slow":   {sample{rate: 1000, nodeRate: 1000, complete: true}, 4 * time.Second, errSlow},
		"another peer was far faster":     {sample{rate: fast / 10, nodeRate: fast, idleRate: fast, complete: true}, 4 * time.Second, errSlow},
		"it is slow, and the last hope":   {sample: sample{rate: 1000, nodeRate: 1000, complete: true, patient: true}},
		"it waits for a slow origin":      {sample: sample{advanced: true}},
		"so does the standby":             {sample{rate: 1000, nodeRate: 1000, standby: true}, 20 * time.Second, errSlowOrigin},
		"its own peer has the bytes":      {sample{advanced: true, upstreamHas: true}, 6 * time.Second, errLagging},
		"its download does not advance":   {sample{standby: true}, 45 * time.Second, errStuck},
		"a download far from us does not": {sample{depth: 3}, time.Minute, errStuck},
	} {
		var past history
		var cause error
		var waited time.Duration
		for timeouts := DefaultTimeouts(); cause == nil && waited < time.Hour; waited += timeouts.Interval {
			cause = past.judge(c.sample, timeouts)
		}
		assert.Equal(t, c.cause, cause, name)
		assert.Equal(t, cmp.Or(c.after, time.Hour), waited, name)
	}
}
