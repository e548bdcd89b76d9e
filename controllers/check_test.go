package controllers_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
)

func (tn *tenant) secret(name string, data map[string]string) *corev1.Secret {
	tn.Helper()
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}, StringData: data}
	tn.create(secret)
	return secret
}

func withSecret(name string, spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec {
	for i := range spec.Files {
		spec.Files[i].SecretRef = &v1alpha1.SecretReference{Name: name}
	}
	return spec
}

// refusal returns the error that a new job of the JobCache "data" gets.
func (a *agent) refusal(podName string) fault.Reason {
	_, err := a.tryAssign(a.tn.pod(podName, using("data"), on(a)), nil)
	return fault.ReasonOf(err)
}

func TestMaxAgeSkipsTheCheckButNeverHidesAnEdit(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	spec := files(tn.serve("a", "one"))
	spec.MaxAge = &metav1.Duration{Duration: time.Hour}
	jc := tn.resolved("data", spec)

	tn.serve("a", "second")
	tn.origin.ResetCounts()
	for i, a := range []*agent{first, second} {
		_, assignment := a.start(fmt.Sprint("within-", i), using("data"))
		assert.Equal(t, jc.Status.Revision, assignment.Revision.ID)
	}
	assert.Zero(t, tn.origin.Sent("").Requests)

	for i, a := range []*agent{first, second} {
		name := fmt.Sprint("edit-", i)
		pod := tn.pod(name, using("data"), on(a))
		tn.edit(jc, func() { jc.Spec.Files[0].Name = name })
		assert.Equal(t, name, a.assign(pod).Revision.Items[0].Name)
	}
}

func TestACheckOlderThanMaxAgeIsRepeated(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	spec := files(tn.serve("a", "one"))
	spec.MaxAge = &metav1.Duration{Duration: 2 * time.Second}
	tn.resolved("data", spec)
	tn.serve("a", "second")
	time.Sleep(spec.MaxAge.Duration)
	_, assignment := a.start("pod", using("data"))
	assert.EqualValues(t, len("second"), assignment.Revision.Items[0].Size)
}

func TestABurstOfJobsSharesChecks(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	tn.resolved("data", files(tn.serve("a", "one")))
	pods := map[*corev1.Pod]*agent{}
	for i := range 30 {
		pods[tn.pod(fmt.Sprint("pod-", i), using("data"), on(a))] = a
	}
	tn.origin.ResetCounts()
	began := time.Now()
	assignAtOnce(t, pods)
	checks := tn.origin.Sent("a").Requests
	assert.Positive(t, checks)
	assert.LessOrEqual(t, checks, 1+int64(time.Since(began)/time.Second))
}

// stall puts a proxy in front of the tenant's origin, which delays each response until release is called.
func (tn *tenant) stall() (url string, asked *atomic.Int32, release func()) {
	asked = &atomic.Int32{}
	released := make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		answer := httptest.NewRecorder()
		request.Header.Del("Range")
		tn.origin.ServeHTTP(answer, request)
		asked.Add(1)
		<-released
		w.Header().Set("ETag", answer.Header().Get("ETag"))
		_, _ = w.Write(answer.Body.Bytes())
	}))
	release = sync.OnceFunc(func() { close(released) })
	tn.Cleanup(func() { release(); server.Close() })
	return server.URL, asked, release
}

func TestAJobNeverJoinsACheckThatBeganBeforeIt(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	pods := map[*corev1.Pod]*agent{}
	url, asked, release := tn.stall()
	tn.serve("a", "one")
	tn.jobCache("data", files(url+"/a"))
	eventually(t, func(c *assert.CollectT) { assert.Positive(c, asked.Load()) })

	tn.serve("a", "second")
	for i, a := range []*agent{first, second} { // one of them calls the leader, whose check is under way
		pods[tn.pod(fmt.Sprint("pod-", i), using("data"), on(a))] = a
	}
	time.AfterFunc(time.Second, release)
	for _, assignment := range assignAtOnce(t, pods) {
		assert.EqualValues(t, len("second"), assignment.Revision.Items[0].Size)
	}
}

func TestAHangingSourceHoldsUpNoOtherTenant(t *testing.T) {
	slow := newTenant(t)
	url, asked, release := slow.stall()
	slow.serve("a", "one")
	const hanging = 12 // more than any pool of workers
	for i := range hanging {
		slow.jobCache(fmt.Sprint("data-", i), files(url+"/a"))
	}
	eventually(t, func(c *assert.CollectT) { assert.GreaterOrEqual(c, int(asked.Load()), hanging) })
	waiting := slow.agent()
	pod := slow.pod("pod", using("data-0"), on(waiting))

	other := anotherTenant(t)
	other.resolved("data", files(other.serve("a", "one")))
	other.agent().start("pod", using("data"))

	err := waiting.post(brokerapi.PathAssign, brokerapi.AssignmentRequest{Claim: claimOf(pod)}, &brokerapi.Assignment{})
	assert.Contains(t, []fault.Reason{brokerapi.Pending, fault.SourceUnavailable}, fault.ReasonOf(err), err)
	release()
	eventually(t, func(c *assert.CollectT) {
		_, err := waiting.tryAssign(pod, nil)
		assert.NoError(c, err)
	})
}

func TestASourceThatRefusesStopsNewJobs(t *testing.T) {
	t.Parallel()
	for status, reason := range map[int]fault.Reason{http.StatusNotFound: fault.NotFound, http.StatusForbidden: fault.AccessDenied} {
		t.Run(string(reason), func(t *testing.T) {
			tn := newTenant(t)
			first, second := tn.agents()
			spec := files(tn.serve("down", "one"), tn.serve("a", "one"))
			spec.Files[1].SHA256 = someDigest
			jc := tn.resolved("data", spec)
			_, running := first.start("running", using("data"))
			first.report(running.Revision.Items[1].Entry, v1alpha1.ReasonCached, "")

			tn.origin.ForceStatus("down", http.StatusServiceUnavailable)
			tn.origin.ForceStatus("a", status)
			assert.Equal(t, reason, first.refusal("cached"), "an item that is only unreachable does not hide it")
			tn.awaitReady(jc, string(reason))

			tn.origin.ForceStatus("a", http.StatusServiceUnavailable)
			assert.Equal(t, fault.SourceUnavailable, second.refusal("later"), "an outage does not bring the revision back")

			tn.origin.ForceStatus("down", 0)
			tn.origin.ForceStatus("a", 0)
			_, assignment := first.start("mended", using("data"))
			assert.Equal(t, running.Revision, assignment.Revision)
		})
	}
}
