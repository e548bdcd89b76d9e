package controllers_test

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/origin"
)

// podAt makes a pod that reports a loopback address, and waits until both replicas know.
func (tn *tenant) podAt(address string, agents ...*agent) *corev1.Pod {
	pod := tn.pod("server")
	pod.Status.PodIP = address
	require.NoError(tn, cluster.api.Status().Update(tn.Context(), pod))
	for _, a := range agents {
		eventually(tn.T, func(c *assert.CollectT) {
			var answer brokerapi.Located
			request := brokerapi.LocateRequest{Namespace: tn.namespace, Address: netip.MustParseAddr(address)}
			require.NoError(c, a.call(brokerapi.PathLocate, request, &answer))
			assert.Equal(c, source.PlaceOwn, answer.Place)
		})
	}
	return pod
}

func TestAPodsFilesAreItsNamespacesAlone(t *testing.T) {
	const address = "127.77.0.1"
	tn, other := newTenant(t), anotherTenant(t)
	server, err := origin.Start(address + ":0")
	require.NoError(t, err)
	defer server.Down()
	spec := files(server.Put("x", []byte("rows")), tn.serve("outside", "rows"))
	a, b := tn.agents()
	pod := tn.podAt(address, a, b)

	refused := other.jobCache("data", spec)
	assert.Contains(t, other.awaitReady(refused, "AddressDenied").Message, "sources.namespaces")
	assert.Zero(t, server.Sent("x").Requests)

	tn.resolved("data", spec)
	user, assignment := a.start("user", using("data"))
	own, outside := assignment.Revision.Items[0], assignment.Revision.Items[1]
	assert.Equal(t, tn.namespace, own.Namespace)
	assert.Empty(t, outside.Namespace)
	for _, item := range assignment.Revision.Items {
		access, err := a.access(user, item.Key)
		require.NoError(t, err)
		require.NotNil(t, access.Tenant)
		assert.Equal(t, tn.namespace, access.Tenant.Namespace)
		assert.Equal(t, item.Namespace == "", access.Tenant.Public)
		assert.True(t, source.Covers(access.Tenant.Ranges, netip.MustParseAddr(address)))
	}

	// The address passes to the other namespace, with a file of the same version.
	tn.remove(pod)
	other.podAt(address, a, b)
	other.resolved("reused", spec)
	_, theirs := other.agent().start("user", using("reused"))
	assert.NotEqual(t, own.Key, theirs.Revision.Items[0].Key)
	assert.Equal(t, outside.Key, theirs.Revision.Items[1].Key)
}
