package controllers_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/controllers/broker"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/quota"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/job"
)

// staleCache acts as an informer cache that has stopped at one version of a pod.
type staleCache struct {
	client.Client
	pod *corev1.Pod
}

func (c staleCache) Get(ctx context.Context, key client.ObjectKey, into client.Object, opts ...client.GetOption) error {
	if pod, isPod := into.(*corev1.Pod); isPod && key == client.ObjectKeyFromObject(c.pod) {
		c.pod.DeepCopyInto(pod)
		return nil
	}
	return c.Client.Get(ctx, key, into, opts...)
}

func (staleCache) IndexField(context.Context, client.Object, string, client.IndexerFunc) error {
	return nil
}

// viaStaleReplica returns the same agent, calling a broker whose cache never sees a later change to pod.
// That broker checks no source, so the job must already have a pin when it is called.
func (a *agent) viaStaleReplica(pod *corev1.Pod) *agent {
	cache := staleCache{Client: cluster.api, pod: pod.DeepCopy()}
	c := kube.Client{Client: cache, Live: cluster.api, Namespace: ownNamespace}
	revisions, err := revision.NewStore(a.tn.Context(), c, cache)
	require.NoError(a.tn, err)
	launchers, err := job.NewLaunchers(nil)
	require.NoError(a.tn, err)
	b := &broker.Broker{Client: c, Quotas: quota.Quotas{Cache: c}, Pinner: &pin.Pinner{Client: c, Revisions: revisions, Launchers: launchers}}
	mux := http.NewServeMux()
	for path, handler := range b.Handlers("system:serviceaccount:" + ownNamespace + ":" + agentAccount) {
		mux.Handle(path, handler)
	}
	server := httptest.NewServer(mux)
	a.tn.Cleanup(server.Close)
	stale := *a
	stale.replica = server.URL
	return &stale
}

func TestAStaleCacheDoesNotLeaveAPodWithTheWrongEnvironment(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	jc := tn.jobCache("data", files(tn.serve("a", "one")))
	pod := tn.pod("pod", using("data"), inJob("j"), on(a))
	other := tn.pod("other", using("data"), inJob("j"), on(a))
	stale := a.viaStaleReplica(pod)

	tn.edit(jc, func() { jc.Spec.Files[0].Name = "b" })
	renamed := a.assign(pod)
	tn.reload(pod)
	require.Equal(t, "/jobcache/b", environment(pod, 0)["JOBCACHE_FILES"])

	// The job moves back to the name that the cached pod has, so that copy of the pod seems to need no change.
	tn.edit(jc, func() { jc.Spec.Files[0].Name = "a" })
	a.awaitMove(other, renamed)
	assignment := stale.assign(pod)
	require.Equal(t, "a", assignment.Revision.Items[0].Name)
	assert.Positive(t, assignment.Delay)
	tn.reload(pod)
	assert.Equal(t, "/jobcache/a", environment(pod, 0)["JOBCACHE_FILES"])
}
