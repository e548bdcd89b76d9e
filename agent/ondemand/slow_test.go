package ondemand_test

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// behindSlowServer pins the origin's file through a server that takes 3 s to answer once slow is set.
// It sets answered after the first such wait.
func (n *node) behindSlowServer(jobCache string) (slow, answered *atomic.Bool) {
	slow, answered = new(atomic.Bool), new(atomic.Bool)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if slow.Load() {
			time.Sleep(3 * time.Second)
			answered.Store(true)
		}
		n.origin.ServeHTTP(w, r)
	}))
	n.t.Cleanup(server.Close)
	n.pin(jobCache, server.URL+"/table")
	return slow, answered
}

func TestAReadWaitsForASlowFirstByte(t *testing.T) {
	n := newNode(t, impatient) // A stall is 2 s.
	data := n.serve(4 * mib)
	slow, _ := n.behindSlowServer("slow")
	slow.Store(true)
	n.requireRead(n.publish("pod", "slow"), data, 2*mib, 100)
}

func TestAfterAFailedDownloadAStreamingPodWaitsForTheFirstByte(t *testing.T) {
	n := newNode(t)
	data := n.serve(20 * mib)
	slow, answered := n.behindSlowServer("table")
	n.setStreaming(nil)
	gate := n.origin.Hold("table", mib)
	first := n.publish("team.first", "table")
	<-gate.Reached()
	n.origin.ForceStatus("table", http.StatusNotFound)
	gate.Release()
	_, err := readAt(first, 19*mib, 100)
	require.ErrorIs(t, err, unix.EIO)

	slow.Store(true)
	n.origin.ForceStatus("table", 0)
	late := n.newVolume("team.late", "table")
	if n.try(command{Publish: late}).Error != "" { // Only the first call reports the failure.
		n.call(command{Publish: late})
	}
	assert.True(t, answered.Load(), "the pod started while the source might still have refused")
	slow.Store(false)
	n.requireRead(late.Target+"/data", data, 19*mib, 100)
}
