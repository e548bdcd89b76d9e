package ondemand_test

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"
)

func TestAReadWaitsForASlowFirstByte(t *testing.T) {
	n := newNode(t, impatient)
	var slow atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if slow.Load() {
			time.Sleep(3 * time.Second) // A stall is 2 s.
		}
		n.origin.ServeHTTP(w, r)
	}))
	defer server.Close()
	data := n.serve(4 * mib)
	n.pin("slow", server.URL+"/table")
	slow.Store(true)
	n.requireRead(n.publish("pod", "slow"), data, 2*mib, 100)
}
