package controllers_test

import (
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/origin"
)

func TestReplicasMakeNoNewRevision(t *testing.T) {
	tn := newTenant(t)
	balancer := origin.NewBalancer(5, origin.PerRequest)
	balancer.Put("plain", []byte("one"))
	balancer.Put("checksummed", []byte("one"))
	server := httptest.NewServer(balancer)
	defer server.Close()
	spec := files(server.URL+"/plain", server.URL+"/checksummed")
	spec.Files[1].SHA256 = someDigest
	jc := tn.resolved("data", spec)
	first, second := tn.agents()
	for _, a := range []*agent{first, second, first} {
		balancer.Put("checksummed", []byte("one"))
		_, assignment := a.start(rand.String(8), using("data"))
		assert.Equal(t, jc.Status.Revision, assignment.Revision.ID)
	}

	balancer.Put("plain", []byte("two"))
	_, assignment := first.start("changed", using("data"))
	assert.NotEqual(t, jc.Status.Revision, assignment.Revision.ID)
}

func TestMaxAgeDoesNotReuseACheckThatNeverLookedForWebPages(t *testing.T) {
	tn := newTenant(t)
	spec := files(tn.serve("weights.bin", "bytes"))
	spec.MaxAge = &metav1.Duration{Duration: time.Hour}
	jc, a := tn.resolved("data", spec), tn.agent()
	tn.serve("weights.bin", "<html>Sign in</html>")
	a.start("within-max-age", using("data"))

	name := revision.ObjectName(client.ObjectKeyFromObject(jc), jc.Status.Revision)
	stored := &appsv1.ControllerRevision{ObjectMeta: metav1.ObjectMeta{Namespace: ownNamespace, Name: name}}
	tn.edit(stored, func() { delete(stored.Annotations, "jobcache.dev/no-web-pages") })
	eventually(t, func(c *assert.CollectT) {
		_, err := a.tryAssign(tn.pod(rand.String(8), using("data"), on(a)), nil)
		require.Equal(c, fault.AccessDenied, fault.ReasonOf(err))
	})
}
