package budget

import (
	"maps"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestNoUserTakesAWholePool(t *testing.T) {
	pool := NewPool(80)
	takeAll := func(user string) (taken int) {
		for pool.TryTake(user, 4) {
			taken += 4
		}
		return taken
	}
	assert.Equal(t, 60, takeAll("stalled"))
	assert.Equal(t, 12, takeAll("second"))
	for _, user := range []string{"third", "fourth", "fifth"} {
		assert.Equal(t, 4, takeAll(user), "everyone can make progress")
	}
	for user, units := range maps.Clone(pool.held) {
		pool.Release(user, units)
	}
	assert.Equal(t, NewPool(80), pool)
}

func TestBusyUsersEndUpWithEqualShares(t *testing.T) {
	pool := NewPool(256)
	fillUp(pool, "first")
	for range 1000 {
		for _, user := range []string{"first", "second"} {
			if pool.held[user] > 0 {
				pool.Release(user, 1)
			}
			fillUp(pool, user)
		}
	}
	assert.InDelta(t, pool.held["first"], pool.held["second"], 4)
}

func fillUp(pool *Pool, user string) {
	for more := true; more; {
		more = pool.TryTake(user, 1)
	}
}
