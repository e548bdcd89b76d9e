package budget

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestABudgetFollowsItsMachine(t *testing.T) {
	const gib = 1 << 30
	for name, c := range map[string]struct {
		machine Machine
		memory  int64
		scale   int
	}{
		"a small node":             {Machine{Cores: 2, Memory: 4 * gib}, SmallMemory, 1},
		"a GPU node":               {Machine{Cores: 96, Memory: 1024 * gib}, 12 * SmallMemory, 12},
		"many cores, less memory":  {Machine{Cores: 64, Memory: 24 * gib}, 2 * SmallMemory, 2},
		"a container with a limit": {Machine{Cores: 96, Memory: 1024 * gib, MemoryLimit: gib}, gib / 2, 2},
	} {
		assert.Equal(t, c.memory, c.machine.AgentMemory(), name)
		node := New(c.machine, c.memory)
		assert.Equal(t, c.scale, node.Scale, name)
		assert.Equal(t, 192*c.scale, node.Connections.Most(), name)
		assert.Equal(t, 1, New(c.machine, 64<<20).Scale, "%s, with a low GOMEMLIMIT", name)
		assert.Equal(t, c.scale, New(c.machine, 100*gib).Scale, "%s, with a high GOMEMLIMIT", name)
	}
}

func fillUp(s *Share, step int) int {
	for more := true; more; {
		more = s.TryTake(step)
	}
	return s.Held()
}

func TestNoUserTakesAWholePool(t *testing.T) {
	pool := NewPool(80)
	var shares []*Share
	for i, want := range []int{60, 12, 4, 4, 4} {
		shares = append(shares, pool.Share(&User{Tenant: string(rune('a' + i))}))
		assert.Equal(t, want, fillUp(shares[i], 4))
	}
	for _, share := range shares {
		share.Release(share.Held())
	}
	assert.Equal(t, NewPool(80), pool)
}

func TestTenantsEndUpWithEqualShares(t *testing.T) {
	pool := NewPool(256)
	var shares []*Share
	for _, tenant := range []string{"many", "many", "many", "one"} {
		shares = append(shares, pool.Share(&User{Tenant: tenant}))
		fillUp(shares[len(shares)-1], 1)
	}
	for range 1000 {
		for _, share := range shares {
			share.Release(1)
			fillUp(share, 1)
		}
	}
	assert.InDelta(t, shares[3].Held(), shares[0].Held()+shares[1].Held()+shares[2].Held(), 8)
	assert.InDelta(t, shares[0].Held(), shares[2].Held(), 4)
}

func background(tenant string) *User {
	user := &User{Tenant: tenant}
	user.Background.Store(true)
	return user
}

func TestAPrefetchHasFewConnectionsWhileAPodWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := NewPool(256)
		forPod, prefetch := pool.Share(&User{Tenant: "a"}), pool.Share(background("b"))
		require.True(t, forPod.TryTake(1))
		for range 10 {
			go func() { assert.NoError(t, prefetch.Take(t.Context(), nil)) }()
		}
		synctest.Wait()
		assert.Equal(t, backgroundUnits, prefetch.Held())
		forPod.Release(1)
		synctest.Wait()
		assert.Equal(t, 10, prefetch.Held())
	})
}

// received returns the MiB that each user gets in ten seconds under a cap of 60 MiB a second.
func received(t *testing.T, connections map[*User]int) map[*User]float64 {
	got := map[*User]float64{}
	synctest.Test(t, func(t *testing.T) {
		const block = 256 << 10
		bandwidth := NewBandwidth(60 << 20)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		var mu sync.Mutex
		var running sync.WaitGroup
		for user, count := range connections {
			for range count {
				running.Go(func() {
					for bandwidth.Wait(ctx, user, block) == nil {
						mu.Lock()
						got[user] += 0.25
						mu.Unlock()
					}
				})
			}
		}
		running.Wait()
		assert.Empty(t, bandwidth.waiting)
	})
	return got
}

func TestBandwidthGoesToPodsFirstAndToTenantsEqually(t *testing.T) {
	wide, narrow, other, prefetch := &User{Tenant: "a"}, &User{Tenant: "a"}, &User{Tenant: "b"}, background("c")
	got := received(t, map[*User]int{wide: 32, narrow: 1, other: 1, prefetch: 8})
	assert.InDelta(t, 141, got[wide], 5)
	assert.InDelta(t, 141, got[narrow], 5)
	assert.InDelta(t, 282, got[other], 5)
	assert.InDelta(t, 37, got[prefetch], 5)
	assert.InDelta(t, 600, received(t, map[*User]int{prefetch: 8})[prefetch], 5)
}

// download runs requests of 4 MiB through a Limiter for a while. link returns the bytes a second of all connections.
// It returns the bytes that came, and the mean number of connections.
func download(t *testing.T, l *Limiter, length time.Duration, link func(open int) float64) (bytes, connections float64) {
	const step, size = 10 * time.Millisecond, 4 << 20
	ctx, cancel := context.WithTimeout(t.Context(), length)
	defer cancel()
	var total, steps atomic.Int64
	var running sync.WaitGroup
	for l.Acquire(ctx, nil) == nil {
		running.Go(func() {
			defer l.Release()
			for left := size; left > 0 && ctx.Err() == nil; {
				time.Sleep(step + time.Duration(left%7)) // Requests would otherwise all end at one instant.
				open := l.Open()
				n := int(link(open) / float64(open) * step.Seconds())
				l.Received(n)
				total.Add(int64(n))
				steps.Add(1)
				left -= n
			}
		})
	}
	running.Wait()
	return float64(total.Load()), float64(steps.Load()) / float64(length/step)
}

func TestConnectionsFollowWhatTheyBring(t *testing.T) {
	const mib = 1 << 20
	for name, c := range map[string]struct {
		perConnection, link float64
		least, most         float64
	}{
		"slow connections": {2 * mib, 256 * mib, 110, 192},
		"a fast node":      {85 * mib, 6000 * mib, 64, 150},
		"a slow link":      {85 * mib, 50 * mib, 4, 10},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l := New(Machine{}, 0).NewLimiter(&User{}, 16, 4)
				link := func(open int) float64 { return min(float64(open)*c.perConnection, c.link) }
				bytes, _ := download(t, l, 5*time.Second, link)
				assert.Greater(t, bytes/5, 0.85*c.link, "in the first seconds")
				download(t, l, 20*time.Second, link)
				bytes, connections := download(t, l, 20*time.Second, link)
				assert.Greater(t, bytes/20, 0.95*c.link, "later")
				assert.InDelta(t, (c.least+c.most)/2, connections, (c.most-c.least)/2)
			})
		})
	}
}

func TestConnectionsWidenAgainWhenTheLinkFreesUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New(Machine{}, 0).NewLimiter(&User{}, 16, 4)
		download(t, l, time.Minute, func(int) float64 { return 8 << 20 })
		assert.LessOrEqual(t, l.Limit(), 8)
		download(t, l, 20*time.Second, func(open int) float64 { return float64(open) * (2 << 20) })
		assert.GreaterOrEqual(t, l.Limit(), 128)
	})
}

func TestConnectionsDoNotWidenWhileTheyWaitForThisNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New(Machine{}, 0).NewLimiter(&User{}, 16, 4)
		l.local.Store(100)
		_, connections := download(t, l, 10*time.Second, func(open int) float64 { return float64(open) * (20 << 20) })
		assert.LessOrEqual(t, connections, 16.0)
	})
}

func TestFillsPauseOnlyWhileTheyCrowdOthersOut(t *testing.T) {
	pod, prefetch := &User{}, background("a")
	for name, c := range map[string]struct {
		fills []*User
		// own and others are the cores that each would take, of 8.
		own, others float64
		pauses      bool
	}{
		"two fills beside a busy program": {[]*User{pod, {}}, 6, 2, true},
		"a prefetch beside one":           {[]*User{prefetch}, 6, 2, true},
		"a pod's only fill beside one":    {[]*User{pod}, 6, 2, false},
		"cores to spare":                  {[]*User{prefetch}, 5, 2, false},
		"nobody else wants them":          {[]*User{prefetch}, 7.5, 0.5, false},
		"the others have most already":    {[]*User{prefetch}, 2, 6, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			used := cpuUsage{busy: 1}
			cpu := &CPU{cores: 8, usage: func(ofNode bool) cpuUsage {
				if !ofNode {
					return cpuUsage{own: used.own}
				}
				return used
			}}
			for _, fill := range c.fills {
				defer cpu.Join(fill)()
			}
			paused := 0
			for range 1000 {
				const step = 10 * time.Millisecond
				own := c.own
				if cpu.Pause() > 0 {
					own, paused = 0, paused+1
				}
				time.Sleep(step)
				used.own += own * step.Seconds()
				used.busy += (own + c.others) * step.Seconds()
				used.idle += (8 - own - c.others) * step.Seconds()
			}
			assert.Equal(t, c.pauses, paused > 0, name)
			assert.Less(t, paused, 880, "%s: fills go on", name)
		})
	}
}

func TestUrgentWaitersGoFirstButNotAlways(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		share := NewPool(100).Share(&User{})
		share.SetLimit(1)
		require.True(t, share.TryTake(1))
		order := make(chan bool, 20)
		for i := range cap(order) {
			urgent := i >= 10
			go func() {
				assert.NoError(t, share.Take(t.Context(), func() bool { return urgent }))
				order <- urgent
			}()
			synctest.Wait()
		}
		urgentAmongFirst := 0
		for i := range cap(order) {
			if share.Release(1); <-order && i < inOrderTurn {
				urgentAmongFirst++
			}
		}
		assert.Equal(t, inOrderTurn-1, urgentAmongFirst)
	})
}
