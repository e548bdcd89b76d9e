package store

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// trickle writes a file in small steps, so that a measurement of it is out of date at once.
func trickle(_ context.Context, e content.Entry, staging *Staging) error {
	file, err := os.Create(staging.DataPath())
	for written := int64(0); written < e.Size && err == nil; written += 4 * kib {
		_, err = file.Write(make([]byte, 4*kib))
	}
	return errors.Join(err, file.Close())
}

// Three pods at a time always fit, whatever else the cache holds.
func TestNoPodIsRefusedWhileThereIsRoom(t *testing.T) {
	const pods, size = 3, 2 * mib
	const room = pods*(size+overhead) + 100*kib
	for name, config := range map[string]Config{
		"by capacity": {Disks: []Disk{{Capacity: Bytes(room)}}},
		"by minFree":  {Disks: []Disk{{Capacity: Bytes(16 * mib)}}, MinFree: Bytes(16*mib - room)},
	} {
		t.Run(name, func(t *testing.T) {
			config.Disks[0].Path = tmpfs(t, "size=16m")
			n := openNode(t, config)
			var running sync.WaitGroup
			for pod := range pods {
				running.Go(func() {
					random, id := rand.New(rand.NewPCG(uint64(pod), 2)), fmt.Sprint("pod ", pod)
					for range 25 * *modelSeeds {
						_, err := n.try(holdOf(id, file(fmt.Sprint(random.IntN(50)), size)), trickle)
						if !assert.NoError(t, errors.Join(err, n.Release(id))) {
							return
						}
					}
				})
			}
			running.Wait()
			n.requireAccounted()
		})
	}
}

func TestPodWaitsForThePackedBytesOfACommit(t *testing.T) {
	var armed atomic.Bool
	flushing, resume := make(chan struct{}), make(chan struct{})
	n := openNode(t, Config{Disks: []Disk{{Path: t.TempDir(), Capacity: Bytes(3 * mib)}}, beforeWrite: func(step string) {
		if step == "flush" && armed.CompareAndSwap(false, true) {
			close(flushing)
			<-resume
		}
	}})
	n.begin(holdOf("first", file("env", mib)), n.writePacked)
	<-flushing
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	second := holdOf("second", file("model", mib+mib/2))
	_, err := n.Acquire(ctx, second, writer(n.write).fill)
	close(resume)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	n.get(second)
}

func TestNoSpaceStatesWhatCouldBeHad(t *testing.T) {
	n := openNode(t, Config{Disks: []Disk{{Path: tmpfs(t, "size=8m"), Capacity: Bytes(7 * mib)}}, MinFree: Bytes(2 * mib)})
	n.cache(file("unused", mib))
	g := newGate()
	n.begin(holdOf("running", file("running", 3*mib)), g.after(failWith(nil)))
	<-g.arrived
	var tries atomic.Int64
	err := n.fails(holdOf("pod", itemOf(content.Archive, "env", kib)), n.unpacking(4*mib, &tries), fault.NoSpace)
	assert.ErrorContains(t, err, "no room for 3.0 MiB")
	assert.ErrorContains(t, err, "has 3.0 MiB in use of a capacity of 7.0 MiB, and its filesystem 5.0 MiB free with a minFree of 2.0 MiB")
}

func TestEntryWaitsOnlyBrieflyForARivalThatTrickles(t *testing.T) {
	n, g := newNode(t, mib), newGate()
	var tries atomic.Int64
	n.begin(holdOf("rival", itemOf(content.Archive, "rival", kib)), g.after(n.unpacking(100*kib, &tries)))
	<-g.arrived
	n.get(holdOf("brief", file("brief", 300*kib)))
	loser := holdOf("loser", itemOf(content.Archive, "loser", kib))
	_ = n.fails(loser, n.unpacking(700*kib, &tries), fault.NoSpace)
	require.NoError(t, n.Release("brief"))
	n.begin(loser, n.unpacking(700*kib, &tries))

	n.pass(30 * time.Second)
	_, err := n.try(loser, n.unpacking(700*kib, &tries))
	require.NoError(t, err)
}
