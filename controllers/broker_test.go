package controllers_test

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
)

func TestOnlyPublicItemsAreSharedBetweenNamespaces(t *testing.T) {
	tn := newTenant(t)
	url := tn.serve("a", "one")
	spec := files(url+"#public", url+"#secret", url+"?sig=x#query", strings.Replace(url, "//", "//me:pw@", 1)+"#user")
	spec.Files[1].SecretRef = &v1alpha1.SecretReference{Name: "login"}
	for i := range spec.Files {
		spec.Files[i].SHA256 = someDigest
	}
	itemsOf := func(tn *tenant, name string) []content.Item {
		tn.jobCache(name, spec)
		_, assignment := tn.agent().start(name, using(name), inJob("same"))
		return assignment.Revision.Items
	}
	other := anotherTenant(t)
	tn.secret("login", map[string]string{"token": "t"})
	other.secret("login", map[string]string{"token": "t"})
	ours, theirs := itemsOf(tn, "data"), itemsOf(other, "data")

	assert.Equal(t, ours, itemsOf(tn, "sibling"))
	assert.Equal(t, ours[0], theirs[0])
	assert.Empty(t, ours[0].Namespace)
	for i, item := range ours[1:] {
		assert.Equal(t, tn.namespace, item.Namespace, item.Name)
		for _, visible := range []content.Item{theirs[0], theirs[i+1]} {
			assert.NotEqual(t, visible.Key, item.Key, item.Name)
			assert.NotEqual(t, visible.DigestKey, item.DigestKey, item.Name)
		}
	}
}

func TestACredentialGoesOnlyToTheNodeThatNeedsIt(t *testing.T) {
	tn := newTenant(t)
	a, elsewhere := tn.agents()
	secret := tn.secret("login", map[string]string{"token": "first"})
	url := tn.serve("a", "one")
	tn.resolved("data", withSecret("login", files(url)))
	tn.resolved("unused", withSecret("login", files(url)))
	pod, assignment := a.start("pod", using("data"))
	key := assignment.Revision.Items[0].Key

	tn.edit(secret, func() { secret.Data["token"] = []byte("rotated") })
	access, err := a.access(pod, key)
	require.NoError(t, err)
	assert.Equal(t, url, access.URI)
	assert.Equal(t, "rotated", string(access.Secret["token"]))
	blobs, err := listing.Collect(listing.FromBytes(access.Listing, "").Blobs())
	require.NoError(t, err)
	require.Len(t, blobs, 1)
	assert.EqualValues(t, len("one"), blobs[0].Size)

	refusal := func(a *agent, change func(*brokerapi.AccessRequest)) fault.Reason {
		request := brokerapi.AccessRequest{Claim: claimOf(pod), Key: key}
		change(&request)
		return fault.ReasonOf(a.call(brokerapi.PathAccess, request, &brokerapi.Access{}))
	}
	asIs := func(*brokerapi.AccessRequest) {}
	assert.Equal(t, brokerapi.ClaimEnded, refusal(elsewhere, asIs))
	assert.Equal(t, brokerapi.ClaimEnded, refusal(a, func(r *brokerapi.AccessRequest) { r.Claim.PodUID = "an earlier pod's" }))
	assert.Equal(t, brokerapi.ClaimEnded, refusal(a, func(r *brokerapi.AccessRequest) { r.Claim.JobCache = "unused" }))
	assert.Equal(t, brokerapi.Superseded, refusal(a, func(r *brokerapi.AccessRequest) { r.Key = content.KeyOf("another") }))
	_, err = elsewhere.tryAssign(pod, nil)
	assert.Equal(t, brokerapi.ClaimEnded, fault.ReasonOf(err))
	assert.Equal(t, brokerapi.ClaimEnded, fault.ReasonOf(elsewhere.commitPin(pod, assignment, "digest")))
	_, err = a.access(tn.pod("unpinned", using("data"), on(a)), key)
	assert.Equal(t, brokerapi.Superseded, fault.ReasonOf(err))

	tn.remove(secret)
	assert.Equal(t, fault.SecretNotFound, refusal(a, asIs))
}

func TestAClaimEndsWithItsPod(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	tn.jobCache("data", files(tn.serve("a", "one")))
	for name, end := range map[string]func(*corev1.Pod) error{
		"terminating": func(pod *corev1.Pod) error { return cluster.api.Delete(t.Context(), pod) },
		"deleted":     func(pod *corev1.Pod) error { return cluster.api.Delete(t.Context(), pod, client.GracePeriodSeconds(0)) },
		"failed": func(pod *corev1.Pod) error {
			pod.Status.Phase = corev1.PodFailed
			return cluster.api.Status().Update(t.Context(), pod)
		},
	} {
		pod := tn.pod(name, using("data"), on(a))
		wanted := func() error { return a.call(brokerapi.PathWanted, claimOf(pod), &struct{}{}) }
		require.NoError(t, wanted())
		require.NoError(t, end(pod))
		eventually(t, func(c *assert.CollectT) { assert.Equal(c, brokerapi.ClaimEnded, fault.ReasonOf(wanted()), name) })
	}
}

func TestTheBrokerServesOnlyAgents(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	tn.jobCache("data", files(tn.serve("a", "one")))
	pod := tn.pod("pod", using("data"), on(a))
	tn.create(&corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: agentAccount}})
	for about, bearer := range map[string]string{
		"no token":                    "",
		"a malformed token":           "text",
		"a tenant's account":          a.tokenOf(tn.namespace, agentAccount, brokerapi.Audience),
		"a token for the API server":  a.tokenOf(ownNamespace, agentAccount),
		"a token that has no pod yet": token(t, ownNamespace, agentAccount, authenticationv1.TokenRequestSpec{Audiences: []string{brokerapi.Audience}}),
	} {
		caller := *a
		caller.token = bearer
		_, err := caller.tryAssign(pod, nil)
		assert.ErrorContains(t, err, "401 Unauthorized: the broker serves only jobcache's agents", about)
	}
	a.assign(pod)
}

func TestCredentialsStayOutOfWhatOthersRead(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	const hidden = "hush-hush"
	tn.secret("login", map[string]string{"token": hidden})
	url := tn.serve("a", "one")
	spec := files(url+"?sig="+hidden, strings.Replace(url, "//", "//me:"+hidden+"@", 1)+"#user", url+"#secret")
	spec.Files[2].SecretRef = &v1alpha1.SecretReference{Name: "login"}
	jc := tn.resolved("data", spec)
	pod, assignment := a.start("pod", using("data"))
	access, err := a.access(pod, assignment.Revision.Items[0].Key)
	require.NoError(t, err)
	require.Contains(t, access.URI, hidden)

	seen := []any{jc.Status, assignment, pod}
	for _, item := range assignment.Revision.Items {
		seen = append(seen, a.report(item.Entry, v1alpha1.ReasonCached, ""))
	}
	tn.origin.ForceStatus("a", http.StatusForbidden)
	_, err = a.tryAssign(tn.pod("refused", using("data"), on(a)), nil)
	require.Error(t, err)
	tn.awaitReady(jc, string(fault.AccessDenied))
	tn.awaitEvent(jc, string(fault.AccessDenied))
	seen = append(seen, err.Error(), jc.Status)

	tn.origin.ForceStatus("a", 0)
	tn.awaitReady(jc, v1alpha1.ReasonResolved)
	tn.origin.Down()
	tn.edit(jc, func() { jc.Spec.StaleIfError = &metav1.Duration{Duration: time.Hour} })
	served, _ := a.start("served-on", using("data"))
	tn.awaitEvent(served, string(fault.SourceUnavailable))
	tn.awaitEvent(jc, string(fault.SourceUnavailable))

	var events eventsv1.EventList
	require.NoError(t, cluster.api.List(t.Context(), &events, client.InNamespace(tn.namespace)))
	all, err := json.Marshal(append(seen, events))
	require.NoError(t, err)
	assert.NotContains(t, string(all), hidden)
	assert.Empty(t, logged(hidden))
}
