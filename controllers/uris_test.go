package controllers_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/fault"
)

func TestACredentialInAURIIsStoredOnlyInASecret(t *testing.T) {
	tn := newTenant(t)
	plain := tn.serve("x", "rows")
	uri := func(password, signature string) string {
		return strings.Replace(plain, "//", "//me:"+password+"@", 1) + "?sig=" + signature
	}
	jc, a := tn.resolved("data", files(uri("hunter1", "hunter2"))), tn.agent()
	pod, assignment := a.start("user", using("data"))
	given := func() (string, error) {
		access, err := a.access(pod, assignment.Revision.Items[0].Key)
		return access.URI, err
	}
	requireGiven := func(want string) {
		t.Helper()
		got, err := given()
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	setURI := func(uri string) {
		tn.edit(jc, func() { jc.Spec = files(uri) })
		tn.awaitReady(jc, "Resolved")
	}
	name := metav1.ObjectMeta{Namespace: ownNamespace, Name: revision.ObjectName(client.ObjectKeyFromObject(jc), assignment.Revision.ID)}
	stored, secret := &appsv1.ControllerRevision{ObjectMeta: name}, &corev1.Secret{ObjectMeta: name}
	tn.reload(stored)
	assert.NotContains(t, string(stored.Data.Raw), "hunter")
	tn.reload(secret)
	assert.Equal(t, stored.UID, secret.OwnerReferences[0].UID, "it goes when the revision does")
	requireGiven(uri("hunter1", "hunter2"))

	setURI(uri("hunter3", "hunter2"))
	assert.Equal(t, assignment.Revision.ID, jc.Status.Revision, "the id tells nothing of the password")
	requireGiven(uri("hunter3", "hunter2"))

	tn.remove(secret)
	requireGiven(uri("hunter3", "hunter2"))

	setURI(uri("hunter3", "another"))
	_, err := given()
	assert.Equal(t, fault.SecretNotFound, fault.ReasonOf(err), "another query may be another file")

	setURI(uri("hunter3", "hunter2"))
	setURI(plain)
	requireGiven(uri("hunter3", "hunter2"))
}
