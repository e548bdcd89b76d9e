//go:build soak

package soak

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/test/sandbox"
)

// unreadable is what a pod reports for an item in place of its digest.
const unreadable = "unreadable"

// excuse is a promise that the manual suspends during some faults.
type excuse int

const (
	// mayFailReads: a read through FUSE needs its source, credentials from the controller, and the agent or its keeper.
	mayFailReads excuse = 1 << iota
	// mayKillPods: pods do not outlive their node.
	mayKillPods
)

// run is the pods that must see one version: a Job's, or those of one ReplicaSet of a Deployment.
type run struct {
	*job
	name       string
	began      time.Time
	rolledBack atomic.Bool

	// These belong to judge.mu. digests has the run's version of each item.
	digests map[*item]string
	pods    map[string]bool
	reports int
}

// versions returns those of an item that the run may have been pinned to.
func (r *run) versions(it *item) []string { return it.since(r.began.Add(-r.cache.maxAge)) }

// itemOfRevision names one item in one revision of a JobCache.
type itemOfRevision struct {
	cache    *cache
	revision string
	item     *item
}

// judge hears what each pod has read. It is safe for concurrent use.
type judge struct {
	t      *testing.T
	client client.Reader
	url    string
	// heldDamage reports whether a pod held a damaged copy of an item before its agent found the damage.
	heldDamage func(podItem) bool

	mu   sync.Mutex
	runs map[string]*run
	// excusedUntil has the end of the last fault that gave each excuse.
	excusedUntil map[excuse]time.Time
	// ofRevision has the first digest that any pod reported.
	ofRevision                        map[itemOfRevision]string
	right, excusable, damaged, labels int
}

func startJudge(t *testing.T, c *sandbox.Cluster, heldDamage func(podItem) bool) *judge {
	j := &judge{
		t: t, client: c.Client, heldDamage: heldDamage,
		runs: map[string]*run{}, excusedUntil: map[excuse]time.Time{}, ofRevision: map[itemOfRevision]string{},
	}
	listener, err := net.Listen("tcp", sandbox.Address+":0")
	require.NoError(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: j}}
	server.Start()
	t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
	j.url = server.URL
	return j
}

// expect returns a job's run of that name, which begins now if it is new.
func (j *judge) expect(job *job, name string) *run {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.runs[name] == nil {
		j.runs[name] = &run{job: job, name: name, began: time.Now(), digests: map[*item]string{}, pods: map[string]bool{}}
	}
	return j.runs[name]
}

func (j *judge) run(name string) *run {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.runs[name]
}

func (j *judge) excuse(what excuse, until time.Time) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, one := range []excuse{mayFailReads, mayKillPods} {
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

// ServeHTTP takes one report: the pod, its run, the revision that its volume names, and each item's digest under its name.
func (j *judge) ServeHTTP(_ http.ResponseWriter, request *http.Request) {
	r := j.run(request.FormValue("run"))
	if r == nil {
		return // The request was cut short.
	}
	pod, revision := request.FormValue("pod"), request.FormValue("revision")
	if problem := j.checkLabel(request.Context(), r, pod, revision); problem != "" {
		j.t.Errorf("pod %s of %s: %s", pod, r.job, problem)
	}
	for _, it := range r.cache.items {
		if problem := j.checkItem(r, pod, revision, it, request.FormValue(it.Name)); problem != "" {
			j.t.Errorf("pod %s of %s: item %s: %s", pod, r.job, it.Name, problem)
		}
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	r.pods[pod] = true
	r.reports++
}

// checkLabel compares a pod's label with its volume. checkItem then holds each revision to one set of bytes.
func (j *judge) checkLabel(ctx context.Context, r *run, name, revision string) (problem string) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	var pod corev1.Pod
	if j.client.Get(ctx, client.ObjectKey{Namespace: r.GetNamespace(), Name: name}, &pod) != nil {
		return "" // The pod has just gone, or the API server is down.
	}
	if label := pod.Labels["jobcache.dev/revision"]; label == "" || label != revision {
		return fmt.Sprintf("its label names the revision %q, and its volume has %q", label, revision)
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.labels++
	return ""
}

func (j *judge) checkItem(r *run, pod, revision string, it *item, digest string) (problem string) {
	allowed, failing := r.versions(it), j.excused(r.job, mayFailReads)
	// A service may move on once all of its pods have died. If one has not, its next report differs, and fails.
	mayMove := r.isService() && !r.rolledBack.Load() && j.excused(r.job, mayKillPods)
	wrong := digest != unreadable && digest != "" && !slices.Contains(it.since(time.Time{}), digest)
	damaged := wrong && j.heldDamage(podItem{r.GetNamespace(), pod, it.Name})
	inRevision := itemOfRevision{r.cache, revision, it}
	j.mu.Lock()
	defer j.mu.Unlock()
	differs := func(earlier string) bool { return earlier != "" && earlier != digest }
	switch {
	case digest == unreadable && (it.onDemand || r.cache.streams && !it.archive) && (len(allowed) > 1 || failing):
		j.excusable++
		return ""
	case digest == unreadable || digest == "":
		return "it could not be read"
	case damaged:
		j.damaged++
		return ""
	case wrong:
		return "WRONG BYTES: no version has the digest " + digest
	case !slices.Contains(allowed, digest):
		return "the job got a version that had been replaced before it began"
	case differs(r.digests[it]) && (!mayMove || r.pods[pod]):
		return fmt.Sprintf("the job has seen two versions (rolled back: %t)", r.rolledBack.Load())
	case differs(j.ofRevision[inRevision]) && !it.unversioned:
		return "another pod with the revision " + revision + " had other bytes"
	}
	r.digests[it], j.ofRevision[inRevision] = digest, digest
	j.right++
	return ""
}

func (j *judge) reportsOf(r *run) int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return r.reports
}

func (j *judge) podsHeardOf(r *run) int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return len(r.pods)
}

func (j *judge) summary() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return fmt.Sprintf("%d reads of an item and %d labels were right; %d reads through FUSE failed with an excuse; %d reads met damage",
		j.right, j.labels, j.excusable, j.damaged)
}
