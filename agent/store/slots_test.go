package store

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/internal/amount"
)

func TestAPodDoesNotQueueBehindPrefetches(t *testing.T) {
	n := newNode(t, 100*mib)
	g := newGate()
	const prefetches = 2 * maxFills
	for i := range prefetches {
		go func() { _ = n.prefetch(file(fmt.Sprint(i), kib), g.after(n.write)) }() // It ends with the store.
		n.until(func() bool { return len(n.fills) == i+1 })
	}
	for range maxFills + 1 {
		assert.False(t, (<-g.arrived).PodWaits())
	}
	n.begin(holdOf("own", file("a", kib), file("b", kib)), g.after(n.write))
	n.begin(holdOf("joins a queued prefetch", file(fmt.Sprint(prefetches-1), kib)), g.after(n.write))
	for range 3 {
		assert.True(t, (<-g.arrived).PodWaits())
	}
}

func TestAFreeSlotGoesToTheTenantThatHasFewest(t *testing.T) {
	n := newNode(t, 100*mib)
	first, rest, others := newGate(), newGate(), newGate()
	n.begin(holdOf("first", file("first", kib)), first.after(n.write))
	for i := range 2 * maxFills {
		n.begin(holdOf(fmt.Sprint(i), file(fmt.Sprint(i), kib)), rest.after(n.write))
	}
	for range maxFills {
		<-rest.arrived
	}
	n.begin(inNamespace("other", holdOf("other", file("a", kib), file("b", kib))), others.after(n.write))
	<-others.arrived
	first.open()
	<-others.arrived
	assert.Empty(t, rest.arrived)
}

func TestALargeNodeRunsMoreFills(t *testing.T) {
	n := openNode(t, Config{Disks: []Disk{{Path: t.TempDir(), Capacity: amount.Bytes(100 * mib)}}, Scale: 3})
	g := newGate()
	for i := range 4 * maxFills {
		n.begin(holdOf(fmt.Sprint(i), file(fmt.Sprint(i), kib)), g.after(n.write))
	}
	for range 3*maxFills + 1 {
		<-g.arrived
	}
	assert.Empty(t, g.arrived)
}
