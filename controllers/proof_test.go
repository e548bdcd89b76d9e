package controllers_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/entryobject"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/s3server"
)

// guarded is a directory whose last file the access key "restricted" may not read. The e2e tests use MinIO's real
// policies instead.
type guarded struct {
	*s3server.Synthetic
	tn       *tenant
	dir      s3server.Directory
	endpoint string
}

func (tn *tenant) guarded(count int) *guarded {
	g := &guarded{tn: tn, dir: s3server.Directory{Name: "dir", Files: count}}
	g.Synthetic = &s3server.Synthetic{Allow: func(request *http.Request, path string) bool {
		return path != g.dir.Path(count-1) || !strings.Contains(request.Header.Get("Authorization"), "=restricted/")
	}}
	server := httptest.NewServer(g)
	tn.Cleanup(server.Close)
	g.endpoint = server.URL
	return g
}

func (g *guarded) keys(accessKey string) map[string]string {
	return map[string]string{"AWS_ENDPOINT_URL": g.endpoint, "AWS_ACCESS_KEY_ID": accessKey, "AWS_SECRET_ACCESS_KEY": "secret"}
}

// spec makes a Secret named after an access key, and returns a spec that uses it.
func (g *guarded) spec(accessKey string, policy v1alpha1.FetchPolicy) v1alpha1.JobCacheSpec {
	g.tn.secret(accessKey, g.keys(accessKey))
	spec := withSecret(accessKey, files(g.dir.URI()))
	spec.Files[0].FetchPolicy = policy
	return spec
}

// reads returns the requests for objects since the last call.
func (g *guarded) reads() int { return int(g.Reads.Swap(0)) }

// readers names the record of the directory's readers.
func (g *guarded) readers() *corev1.Secret {
	item := &revision.Item{Directory: &revision.Directory{}, Origin: content.KeyOf(g.endpoint + strings.TrimPrefix(g.dir.URI(), "s3:/"))}
	item.Namespace = g.tn.namespace
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: ownNamespace, Name: revision.ReadersName(item)}}
}

// fewReads is more than the reads of a few checks, which make one each.
const fewReads = 10

func TestAccessToEachFileIsProvedOnce(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	g := tn.guarded(300)
	tn.resolved("full", g.spec("full", v1alpha1.Eager))
	assert.GreaterOrEqual(t, g.reads(), 300)

	tn.secret("copy", g.keys("full"))
	tn.resolved("copy", withSecret("copy", files(g.dir.URI())))
	first.start("first", using("full"))
	second.start("second", using("copy"))
	assert.Less(t, g.reads(), fewReads, "on either replica, and under any name of the Secret")

	refused := tn.jobCache("restricted", g.spec("restricted", v1alpha1.Eager))
	assert.Contains(t, tn.awaitReady(refused, string(fault.AccessDenied)).Message, g.dir.Path(299))
}

func TestALargeDirectorysProofIsDeferredUntilASecondCredential(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	g := tn.guarded(content.FewFiles + 1)
	tn.resolved("restricted", g.spec("restricted", v1alpha1.Eager))
	pod := tn.pod("waiting", using("restricted"), on(first))
	assignment := first.assign(pod)
	assert.Less(t, g.reads(), fewReads, "its own download will be the proof")

	tn.resolved("full", g.spec("full", v1alpha1.Eager))
	_, other := second.start("full", using("full"))
	assert.Greater(t, g.reads(), content.FewFiles)
	require.Equal(t, assignment.Revision.Items[0].Key, other.Revision.Items[0].Key)

	// The node now has the entry, which it fetched with the other access key.
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.Equal(t, fault.AccessDenied, fault.ReasonOf(first.commitPin(pod, assignment, "digest")))
	}, time.Minute, 10*time.Millisecond)
	g.reads()
	assert.Equal(t, fault.AccessDenied, fault.ReasonOf(first.commitPin(pod, assignment, "digest")))
	assert.Less(t, g.reads(), fewReads, "the refused file is tried first")
}

func TestPagesAreKeptFromPodsThatProvedNothing(t *testing.T) {
	tn := newTenant(t)
	node, _ := tn.agents()
	g := tn.guarded(content.FewFiles + 1)
	tn.resolved("restricted", g.spec("restricted", v1alpha1.OnDemand))
	_, running := node.start("running", using("restricted"))

	// A copy of the Secret can be given another key while its pods run.
	tn.secret("copy", g.keys("restricted"))
	spec := withSecret("copy", files(g.dir.URI()))
	spec.Files[0].FetchPolicy = v1alpha1.OnDemand
	tn.resolved("copy", spec)
	_, copied := node.start("copy", using("copy"))
	assert.NotEqual(t, running.Revision.Items[0].Key, copied.Revision.Items[0].Key)

	tn.resolved("full", g.spec("full", v1alpha1.OnDemand))
	_, other := node.start("full", using("full"))
	assert.NotContains(t, []content.Key{running.Revision.Items[0].Key, copied.Revision.Items[0].Key}, other.Revision.Items[0].Key)
}

func TestProofsAreDeletedWithTheLastRevisionOfTheirDirectory(t *testing.T) {
	tn := newTenant(t)
	g := tn.guarded(3)
	jc, record := tn.resolved("data", g.spec("full", v1alpha1.Eager)), g.readers()
	require.NoError(t, cluster.api.Get(t.Context(), client.ObjectKeyFromObject(record), record))
	require.NoError(t, cluster.api.Delete(t.Context(), jc))
	require.Eventually(t, func() bool {
		return apierrors.IsNotFound(cluster.api.Get(t.Context(), client.ObjectKeyFromObject(record), record))
	}, patience, 50*time.Millisecond)
}

// As after an upgrade, or a restore of the cluster.
func TestALargeDirectoryCachedByAnUnknownCredentialNeedsAProof(t *testing.T) {
	tn := newTenant(t)
	agent, _ := tn.agents()
	g := tn.guarded(content.FewFiles + 1)
	full := tn.resolved("full", g.spec("full", v1alpha1.Eager))
	_, assignment := agent.start("first", using("full"))
	entry := entryobject.New(agent.node, assignment.Revision.Items[0].Entry)
	require.NoError(t, cluster.api.Create(t.Context(), entry))
	t.Cleanup(func() { _ = cluster.api.Delete(context.Background(), entry) })
	tn.resolved("later", withSecret("full", files(g.dir.URI()))) // by when the controller has seen the entry
	require.NoError(t, cluster.api.Delete(t.Context(), full))

	require.NoError(t, cluster.api.Delete(t.Context(), g.readers()))

	tn.awaitReady(tn.jobCache("restricted", g.spec("restricted", v1alpha1.Eager)), string(fault.AccessDenied))
}
