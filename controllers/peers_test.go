package controllers_test

import (
	"crypto/ed25519"
	"crypto/x509"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/peers"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/entryobject"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/peercert"
)

// fetcher is an agent with a pod that needs an entry.
type fetcher struct {
	*agent
	pod    *corev1.Pod
	ticket uint64
	want   brokerapi.Want
}

// peerGroup is a set of nodes that alternate between the replicas. Nothing dials the addresses in its EndpointSlice.
type peerGroup struct {
	*tenant
	nodes []*fetcher
	slice *discoveryv1.EndpointSlice
	entry content.Entry
}

func (tn *tenant) peerGroup(spec v1alpha1.JobCacheSpec, zones ...string) *peerGroup {
	tn.resolved("model", spec)
	f := &peerGroup{tenant: tn, slice: &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Namespace: ownNamespace, Name: tn.namespace, Labels: map[string]string{discoveryv1.LabelServiceName: peers.Service}},
		AddressType: discoveryv1.AddressTypeIPv6, Ports: []discoveryv1.EndpointPort{{Port: new(int32(7443))}},
	}}
	for i := range zones {
		a := tn.agent()
		a.replica = cluster.replicas[i%2]
		f.nodes = append(f.nodes, &fetcher{agent: a})
		f.slice.Endpoints = append(f.slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{fmt.Sprintf("2001:db8::%d", i+1)}, NodeName: &a.node.Name, Zone: &zones[i]})
	}
	require.NoError(tn, cluster.api.Create(tn.Context(), f.slice))
	for i, n := range f.nodes {
		var assignment brokerapi.Assignment
		n.pod, assignment = n.start(fmt.Sprint("task-", i), using("model"), inJob("all"))
		f.entry = assignment.Revision.Items[0].Entry
	}
	return f
}

func (n *fetcher) ask(key content.Key, avoid ...string) (answer brokerapi.Peers, err error) {
	for {
		request := brokerapi.PeersRequest{AccessRequest: brokerapi.AccessRequest{Claim: claimOf(n.pod), Key: key}, Ticket: n.ticket, Avoid: avoid, Want: n.want}
		request.PublicKey = make([]byte, ed25519.PublicKeySize)
		answer = brokerapi.Peers{}
		if err = n.call(brokerapi.PathPeers, request, &answer); err != nil {
			return answer, err
		}
		if n.ticket = answer.Ticket; !answer.Behind {
			return answer, nil
		}
	}
}

// awaitParents waits until a node is given these parents, and no others.
func (f *peerGroup) awaitParents(n *fetcher, avoid []string, want ...*fetcher) {
	f.Helper()
	eventually(f.T, func(c *assert.CollectT) {
		answer, err := n.ask(f.entry.Key, avoid...)
		require.NoError(c, err)
		wanted, got := map[string]bool{}, map[string]bool{}
		for _, parent := range want {
			wanted[parent.node.Name] = true
		}
		for _, parent := range answer.Parents {
			got[parent.Node] = true
		}
		assert.Equal(c, wanted, got)
	})
}

// join puts a node in line, and returns its answer.
func (f *peerGroup) join(n *fetcher) brokerapi.Peers {
	f.Helper()
	n.ticket = 0
	answer, err := n.ask(f.entry.Key)
	require.NoError(f, err)
	return answer
}

// finish reports that a node has the whole entry.
func (f *peerGroup) finish(n *fetcher, manifestDigest string, packedBytes int64) {
	f.Helper()
	object := entryobject.New(n.node, f.entry)
	require.NoError(f, client.IgnoreAlreadyExists(cluster.api.Create(f.Context(), object.DeepCopy())))
	// An update would conflict with the controller's annotations.
	patch := fmt.Appendf(nil, `{"status": {"manifestDigest": %q, "packedBytes": %d, "conditions": [
		{"type": "Ready", "status": "True", "reason": "Cached", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"}]}}`,
		manifestDigest, packedBytes)
	require.NoError(f, cluster.api.Status().Patch(f.Context(), object, client.RawPatch(types.MergePatchType, patch)))
}

func (f *peerGroup) awaitManifest(n *fetcher, want string) {
	f.Helper()
	eventually(f.T, func(c *assert.CollectT) {
		answer, err := n.ask(f.entry.Key)
		require.NoError(c, err)
		assert.Equal(c, want, answer.ManifestDigest)
	})
}

func TestOnlyNodesThatFetchedAnEntryServeItAndOnlyTheOriginsManifestCounts(t *testing.T) {
	tn := newTenant(t)
	f := tn.peerGroup(files(tn.serve("model", "weights")), "", "", "", "", "")
	claimant, first, liar, follower, me := f.nodes[0], f.nodes[1], f.nodes[2], f.nodes[3], f.nodes[4]
	cacheEntry := func(n *fetcher) *v1alpha1.CacheEntry {
		return &v1alpha1.CacheEntry{ObjectMeta: metav1.ObjectMeta{Name: v1alpha1.CacheEntryName(n.node.Name, string(f.entry.Key))}}
	}

	f.finish(claimant, "right", 0)
	answer := f.join(first)
	require.Empty(t, answer.Parents, "a node that only says that it has the entry is no peer")
	assert.NotEmpty(t, answer.Permit)
	assert.Empty(t, f.join(liar).Permit)
	assert.Empty(t, f.join(follower).Permit)

	f.finish(liar, "a wrong one", 0)
	f.finish(follower, "right", 0)
	assert.Empty(t, f.join(me).ManifestDigest, "neither was sent to the origin")
	f.finish(first, "right", 0)
	f.awaitManifest(me, "right")
	f.awaitParents(me, []string{first.node.Name}, follower)

	// The record outlasts the first node's copy, and a node that goes to the origin later cannot replace it.
	eventually(t, func(c *assert.CollectT) {
		object := cacheEntry(follower)
		require.NoError(c, cluster.api.Get(t.Context(), client.ObjectKeyFromObject(object), object))
		assert.Equal(c, "right", object.Annotations["jobcache.dev/manifest"])
	})
	require.NoError(t, cluster.api.Delete(t.Context(), cacheEntry(first)))
	liar.want = brokerapi.NoPeers
	require.NotEmpty(t, f.join(liar).Permit)
	f.finish(liar, "a second wrong one", 0)
	f.join(me)
	f.awaitManifest(me, "right")
	f.awaitParents(me, nil, follower)
}

func TestNodesThatMissTogetherAgreeOnOneForTheOrigin(t *testing.T) {
	tn := newTenant(t)
	f := tn.peerGroup(files(tn.serve("model", "weights")), make([]string, 8)...)
	for range 3 {
		answers, tickets := make([]brokerapi.Peers, len(f.nodes)), map[string]uint64{}
		var all sync.WaitGroup
		for i, n := range f.nodes {
			all.Go(func() {
				var err error
				n.ticket = 0
				answers[i], err = n.ask(f.entry.Key)
				assert.NoError(t, err)
			})
		}
		all.Wait()
		for _, n := range f.nodes {
			tickets[n.node.Name] = n.ticket
		}
		heads := 0
		for _, answer := range answers {
			if len(answer.Parents) == 0 {
				heads++
			}
			for _, parent := range answer.Parents {
				assert.Less(t, tickets[parent.Node], answer.Ticket)
				assert.Regexp(t, `^\[2001:db8::\d\]:7443$`, parent.Address)
			}
		}
		require.Equal(t, 1, heads)
		// All fail, and try again. That status stays until after the next join.
		for _, n := range f.nodes {
			n.report(f.entry, v1alpha1.ReasonFetching, "")
			n.report(f.entry, string(fault.SourceUnavailable), "down")
		}
	}
}

func TestPeersAreNearAliveAndAbleToLend(t *testing.T) {
	tn := newTenant(t)
	f := tn.peerGroup(v1alpha1.JobCacheSpec{Archives: []v1alpha1.Archive{{Item: v1alpha1.Item{URI: tn.serve("env.tar", "packed")}}}}, "a", "b", "b")
	far, near, me := f.nodes[0], f.nodes[1], f.nodes[2]
	f.join(far)
	f.join(near)
	holds := func(n *fetcher, packedBytes int64) { f.finish(n, "the manifest", packedBytes) }
	holds(far, 1)
	holds(near, 1)
	f.awaitParents(me, nil, near)
	f.awaitParents(me, []string{near.node.Name}, far)

	holds(near, 0)
	f.awaitParents(me, nil, far)
	me.want = brokerapi.Unpacked
	f.awaitParents(me, nil, near)
	me.want = 0
	tn.edit(f.slice, func() { f.slice.Endpoints[0].Conditions.Serving = new(false) })
	f.awaitParents(me, nil)

	// A holder whose pod is being replaced is first not serving, and then has no endpoint.
	awaitAway := func(want string, avoid ...string) {
		eventually(t, func(c *assert.CollectT) {
			answer, err := me.ask(f.entry.Key, avoid...)
			require.NoError(c, err)
			assert.Equal(c, want, answer.Away)
		})
	}
	awaitAway(far.node.Name)
	awaitAway("", far.node.Name)
	tn.edit(f.slice, func() { f.slice.Endpoints[0].Conditions.Serving = new(true) })
	awaitAway("")
	tn.edit(f.slice, func() { f.slice.Endpoints = f.slice.Endpoints[1:] })
	awaitAway(far.node.Name)
}

func TestAClientCertIsOnlyForAClaimOfThatNode(t *testing.T) {
	tn := newTenant(t)
	f := tn.peerGroup(files(tn.serve("model", "weights")+"?signature=x"), "")
	mine := f.nodes[0]
	tn.origin.Down()
	answer, err := mine.ask(f.entry.Key)
	require.NoError(t, err)
	assert.EqualValues(t, len("weights"), answer.Blob.Size)

	// The other replica has the same authority.
	stranger := &fetcher{agent: tn.agent(), pod: mine.pod}
	stranger.replica = cluster.replicas[1]
	var identity brokerapi.Identity
	require.NoError(t, stranger.call(brokerapi.PathIdentity, brokerapi.IdentityRequest{PublicKey: make([]byte, ed25519.PublicKeySize)}, &identity))
	parse := func(der []byte) *x509.Certificate {
		certificate, err := x509.ParseCertificate(der)
		require.NoError(t, err)
		return certificate
	}
	assert.Equal(t, []string{peercert.ServerName(stranger.node.Name)}, parse(identity.Certificate).DNSNames)
	require.NoError(t, parse(answer.ClientCert).CheckSignatureFrom(parse(identity.Authority)))
	caller, err := peercert.ClientOf(parse(answer.ClientCert))
	require.NoError(t, err)
	assert.Equal(t, peercert.Client{Node: mine.node.Name, Key: f.entry.Key, Ticket: answer.Ticket}, caller)

	_, err = stranger.ask(f.entry.Key)
	assert.Equal(t, brokerapi.ClaimEnded, fault.ReasonOf(err), "another node's pod")
	_, err = mine.ask(content.KeyOf("another tenant's"))
	assert.Equal(t, brokerapi.Superseded, fault.ReasonOf(err))
	stranger.pod = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: tn.namespace}, Spec: mine.pod.Spec}
	_, err = stranger.ask(f.entry.Key)
	assert.Equal(t, brokerapi.ClaimEnded, fault.ReasonOf(err), "a prefetch that nobody asked for")
	assert.ErrorContains(t, stranger.call(brokerapi.PathIdentity, brokerapi.IdentityRequest{}, &identity), "Ed25519")
}
