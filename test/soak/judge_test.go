//go:build soak

package soak

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/sandbox"
)

// unreadable is what a pod reports for an item in place of its digest.
const unreadable = "unreadable"

// excuse is a promise that the manual suspends during some faults.
type excuse int

const (
	// mayBeStale: a source that cannot be reached leaves its last revision serving.
	mayBeStale excuse = 1 << iota
	// mayFailReads: an on-demand page needs its source, credentials from the controller, and the agent or its keeper.
	mayFailReads
	// mayKillPods: pods do not outlive their node.
	mayKillPods
)

// judge hears what each pod has read. It is safe for concurrent use.
type judge struct {
	t   *testing.T
	url string

	mu   sync.Mutex
	jobs map[string]*job
	// excusedUntil has the end of the last fault that gave each excuse.
	excusedUntil map[excuse]time.Time
	// first has the first digest of each item, by job. A service's pods may differ, so each has its own.
	first                   map[[2]string]string
	reports                 map[string]int
	right, fresh, excusable int
}

func startJudge(t *testing.T) *judge {
	j := &judge{t: t, jobs: map[string]*job{}, excusedUntil: map[excuse]time.Time{}, first: map[[2]string]string{}, reports: map[string]int{}}
	listener, err := net.Listen("tcp", sandbox.Address+":0")
	require.NoError(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: j}}
	server.Start()
	t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
	j.url = server.URL
	return j
}

func (j *judge) expect(job *job) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.jobs[job.GetName()] = job
}

func (j *judge) excuse(what excuse, until time.Time) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, one := range []excuse{mayBeStale, mayFailReads, mayKillPods} {
		if what&one != 0 && until.After(j.excusedUntil[one]) {
			j.excusedUntil[one] = until
		}
	}
}

func (j *judge) excused(job *job, what excuse) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.excusedUntil[what].After(job.created)
}

// versions returns those of an item that a job may have been pinned to.
func (j *judge) versions(job *job, it *item) []string {
	if j.excused(job, mayBeStale) {
		return it.since(time.Time{})
	}
	return it.since(job.created.Add(-job.cache.maxAge))
}

// ServeHTTP takes one report: the job, the pod, and each item's digest under its name.
func (j *judge) ServeHTTP(_ http.ResponseWriter, request *http.Request) {
	j.mu.Lock()
	job := j.jobs[request.FormValue("job")]
	j.mu.Unlock()
	if job == nil {
		return // The request was cut short.
	}
	pod := request.FormValue("pod")
	for _, it := range job.cache.items {
		if problem := j.weigh(job, pod, it, request.FormValue(it.Name)); problem != "" {
			j.t.Errorf("pod %s of %s: item %s: %s", pod, job, it.Name, problem)
		}
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.reports[job.GetName()]++
}

func (j *judge) weigh(job *job, pod string, it *item, digest string) (problem string) {
	allowed, stale, failing := j.versions(job, it), j.excused(job, mayBeStale), j.excused(job, mayFailReads)
	reader := [2]string{job.GetName(), it.Name}
	if job.isService() {
		reader[0] = pod
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	switch first := j.first[reader]; {
	case digest == unreadable && it.onDemand && (len(allowed) > 1 || failing):
		j.excusable++
		return ""
	case digest == unreadable || digest == "":
		return "it could not be read"
	case !slices.Contains(it.since(time.Time{}), digest):
		return "WRONG BYTES: no version has the digest " + digest
	case !slices.Contains(allowed, digest):
		return "the job got a version that had been replaced before it began"
	case first != "" && first != digest:
		return "the job has seen two versions"
	}
	j.first[reader] = digest
	if j.right++; !stale {
		j.fresh++
	}
	return ""
}

func (j *judge) reportsOf(job *job) int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.reports[job.GetName()]
}

func (j *judge) summary() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return fmt.Sprintf("%d reads of an item were right, %d of them also checked for freshness; %d on-demand reads failed with an excuse", j.right, j.fresh, j.excusable)
}
