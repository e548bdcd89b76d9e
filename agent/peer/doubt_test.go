package peer_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// brief is a beat of which a test can sit out a minute's worth.
const brief = hasty / 8

// overwritten returns an entry that only one node has.
func (w *world) overwritten(data []byte) (content.Entry, *node) {
	entry, holder := w.file(data), w.node()
	holder.get(entry)
	w.origin.Put("item", []byte("overwritten"))
	w.origin.ResetCounts()
	return entry, holder
}

func TestOverwrittenSourceWaitsForARestartingHolder(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*node){"known to be down": (*node).stop, "still named": func(n *node) { n.die() }} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, time.Second)
			data := noise(11, mib)
			entry, holder := w.overwritten(data)
			end(holder)

			f := w.node().join(entry)
			w.until("the origin to refuse", func() bool { return w.origin.Sent("item").Requests > 0 })
			holder.start()
			w.requireFile(f.wait(), data)
		})
	}
}

func TestOverwrittenSourceWithNoHolderLeft(t *testing.T) {
	w := newWorld(t, brief)
	entry, holder := w.overwritten(noise(12, mib))
	holder.stop()

	err := w.node().begin(entry).failure()
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err))
	assert.ErrorContains(t, err, "node n1 may hold it")
}

func TestControllerTroubleIsNoChangeOfTheSource(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		trouble error
		beat    time.Duration
	}{
		"an outage":                  {errors.New("no replica answers"), brief},
		"the first pod's end, early": {fault.New(brokerapi.ClaimEnded, "the pod is gone"), calm},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, c.beat)
			entry, _ := w.overwritten([]byte("rows"))
			err := w.node(told(func(brokerapi.PeersRequest, *brokerapi.Peers) error { return c.trouble })).begin(entry).failure()
			assert.Equal(t, fault.Internal, fault.ReasonOf(err).Public())
			assert.ErrorContains(t, err, c.trouble.Error())
		})
	}
}
