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

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/internal/amount"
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
		"by capacity": {Disks: []Disk{{Capacity: amount.Bytes(room)}}},
		"by minFree":  {Disks: []Disk{{Capacity: amount.Bytes(16 * mib)}}, MinFree: amount.Bytes(16*mib - room)},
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

// stallAt returns a node whose first write of a step waits until resume is called.
func stallAt(t *testing.T, step string, capacity int64) (n *node, reached chan struct{}, resume func()) {
	var stalled atomic.Bool
	reached, resumed := make(chan struct{}), make(chan struct{})
	n = openNode(t, Config{Disks: []Disk{{Path: t.TempDir(), Capacity: amount.Bytes(capacity)}}, beforeWrite: func(at string) {
		if at == step && !stalled.Swap(true) {
			close(reached)
			<-resumed
		}
	}})
	resume = sync.OnceFunc(func() { close(resumed) })
	t.Cleanup(resume)
	return n, reached, resume
}

func TestPodWaitsForThePackedBytesOfACommit(t *testing.T) {
	n, reached, resume := stallAt(t, "drop scratch", 3*mib)
	n.begin(holdOf("first", file("env", mib)), n.writePacked)
	<-reached
	second := holdOf("second", file("model", mib+mib/2))
	n.begin(second, n.write)
	resume()
	n.get(second)
	n.requireAccounted()
}

func TestPodWaitsForAPageThatIsBeingReplaced(t *testing.T) {
	n, reached, resume := stallAt(t, "replace pages", pageRoom(2))
	key := n.paged()
	n.put(key, 1, 2)
	var reader sync.WaitGroup
	reader.Go(func() { n.Pages(key).Put(3, pageData(3)) })
	<-reached
	pod := holdOf("pod", file("model", 2*mib))
	n.begin(pod, n.write)
	resume()
	reader.Wait()
	n.get(pod)
}

func TestNoSpaceStatesWhatCouldBeHad(t *testing.T) {
	n := openNode(t, Config{Disks: []Disk{{Path: tmpfs(t, "size=8m"), Capacity: amount.Bytes(7 * mib)}}, MinFree: amount.Bytes(2 * mib)})
	n.cache(file("unused", mib))
	g := newGate()
	n.begin(holdOf("running", file("running", 3*mib)), g.after(failWith(nil)))
	<-g.arrived
	var tries atomic.Int64
	err := n.fails(holdOf("pod", itemOf(content.Archive, "env", kib)), n.unpacking(4*mib, &tries), fault.NoSpace)
	assert.ErrorContains(t, err, "no room for 3.0 MiB")
	assert.ErrorContains(t, err, "has 3.0 MiB in use of a capacity of 7.0 MiB, and its filesystem 5.0 MiB free with a minFree of 2.0 MiB")
}
