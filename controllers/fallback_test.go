package controllers_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
)

func TestAnUnreachableItemWithADigestServesOn(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*tenant, *v1alpha1.JobCache, *corev1.Secret){
		"until the item changes": func(tn *tenant, jc *v1alpha1.JobCache, _ *corev1.Secret) {
			tn.edit(jc, func() { jc.Spec.Files[0].Name = "b" })
		},
		"until the Secret changes": func(tn *tenant, _ *v1alpha1.JobCache, secret *corev1.Secret) {
			tn.edit(secret, func() { secret.Data["token"] = []byte("another") })
		},
	} {
		t.Run(name, func(t *testing.T) {
			tn := newTenant(t)
			first, second := tn.agents()
			secret := tn.secret("login", map[string]string{"token": "t"})
			spec := withSecret("login", files(tn.serve("a", "one")))
			spec.Files[0].SHA256 = someDigest
			jc := tn.resolved("data", spec)

			tn.origin.ForceStatus("a", http.StatusServiceUnavailable)
			for i, a := range []*agent{first, second} {
				_, assignment := a.start(fmt.Sprint("pod-", i), using("data"))
				assert.Equal(t, jc.Status.Revision, assignment.Revision.ID)
			}
			warning := tn.awaitEvent(jc, string(fault.SourceUnavailable))
			assert.Equal(t, corev1.EventTypeWarning, warning.Type)
			assert.Contains(t, warning.Note, jc.Status.Revision)
			tn.awaitReady(jc, v1alpha1.ReasonResolved)

			change(tn, jc, secret)
			assert.Equal(t, fault.SourceUnavailable, first.refusal("refused"))
			tn.awaitReady(jc, string(fault.SourceUnavailable))
		})
	}
}

func TestAnUnreachableItemHoldsNoOtherBack(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	spec := files(tn.serve("fixed", "one"), tn.serve("moving", "one"))
	spec.Files[0].SHA256 = someDigest
	jc := tn.resolved("data", spec)
	_, before := first.start("before", using("data"))

	tn.origin.ForceStatus("fixed", http.StatusTooManyRequests)
	tn.origin.ForceStatus("moving", http.StatusTooManyRequests)
	assert.Equal(t, fault.SourceUnavailable, first.refusal("unchecked"))
	assert.Contains(t, tn.awaitReady(jc, string(fault.SourceUnavailable)).Message, `item "moving"`)

	tn.serve("moving", "second")
	tn.origin.ForceStatus("moving", 0)
	_, after := second.start("after", using("data"))
	assert.Equal(t, before.Revision.Items[0], after.Revision.Items[0], "it outlasts the other item's outage")
	assert.EqualValues(t, len("second"), after.Revision.Items[1].Size)
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) {
		require.Equal(c, after.Revision.ID, status.Revision)
		assert.NotNil(c, status.Items[0].LastSeenTime)
		assert.Nil(c, status.Items[1].LastSeenTime)
	})
}

func TestStaleIfErrorCountsFromWhenTheVersionWasSeen(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	jc := tn.resolved("data", files(tn.serve("down", "one"), tn.serve("up", "one")))
	seen := jc.Status.LastCheckTime
	tn.origin.ForceStatus("down", http.StatusTooManyRequests)
	require.Equal(t, fault.SourceUnavailable, a.refusal("by-default"))
	tn.awaitReady(jc, string(fault.SourceUnavailable))

	tn.serve("up", "second")
	tn.edit(jc, func() { jc.Spec.StaleIfError = &metav1.Duration{Duration: time.Hour} })
	_, assignment := a.start("allowed", using("data"))
	assert.EqualValues(t, len("second"), assignment.Revision.Items[1].Size)
	tn.awaitReady(jc, v1alpha1.ReasonResolved)
	assert.Equal(t, seen, jc.Status.Items[0].LastSeenTime, "checks that fail do not make it younger")

	tn.edit(jc, func() { jc.Spec.StaleIfError.Duration = time.Millisecond })
	assert.Equal(t, fault.SourceUnavailable, a.refusal("too-late"))
}

func TestAPodThatHasLongWaitedReusesAFailedCheckUntilAnEdit(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	jc := tn.jobCache("data", files(tn.origin.URL("a")))
	tn.awaitReady(jc, string(fault.NotFound))
	request := brokerapi.AssignmentRequest{Claim: claimOf(tn.pod("pod", using("data"), on(a))), Waited: time.Hour}
	tn.origin.ResetCounts()
	const calls = 20
	for range calls {
		require.Equal(t, fault.NotFound, fault.ReasonOf(a.call(brokerapi.PathAssign, request, &brokerapi.Assignment{})))
	}
	assert.Less(t, tn.origin.Sent("a").Requests, int64(calls/2), "the controller's own retries are all that is left")

	tn.edit(jc, func() { jc.Spec = files(tn.serve("b", "one") + "#a") })
	eventually(t, func(c *assert.CollectT) {
		assert.NoError(c, a.call(brokerapi.PathAssign, request, &brokerapi.Assignment{}))
	})
}
