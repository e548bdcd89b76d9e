package identity_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/test/chart"
	"github.com/jobcache/jobcache/test/cloud"
	"github.com/jobcache/jobcache/test/envtest"
)

func TestTheChartLetsTheControllerMakeOnlyTokensForACloud(t *testing.T) {
	w := newWorld(t)
	for name, object := range chart.Render(t) {
		if name != "ValidatingAdmissionPolicy/jobcache-tokens" {
			assert.NotContains(t, string(object), "serviceaccounts/token", "%s, with no cloud enabled", name)
		}
	}
	objects := chart.Render(t, "--set", "workloadIdentity.aws.enabled=true")
	for _, kind := range []string{"ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding", "ClusterRole", "ClusterRoleBinding"} {
		var object unstructured.Unstructured
		objects.Get(t, kind+"/jobcache-tokens", &object)
		require.NoError(t, w.api.Create(t.Context(), &object))
	}
	require.NoError(t, w.api.Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "jobcache"}}))
	require.NoError(t, w.api.Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: "jobcache", Name: "reader"}}))
	w.account("reader")

	config := envtest.Config(t)
	config.Impersonate.UserName = cloud.Subject("jobcache", "jobcache-controller")
	controller := kubernetes.NewForConfigOrDie(config)
	request := func(namespace string, seconds *int64, audiences ...string) (*authenticationv1.TokenRequest, error) {
		spec := authenticationv1.TokenRequestSpec{Audiences: audiences, ExpirationSeconds: seconds}
		return controller.CoreV1().ServiceAccounts(namespace).CreateToken(
			t.Context(), "reader", &authenticationv1.TokenRequest{Spec: spec}, metav1.CreateOptions{})
	}
	short, own := new(int64(600)), w.readerToken().Spec.Audiences[0]
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		_, err := request(w.namespace, short)
		assert.ErrorContains(c, err, "only for the audience")
	}, time.Minute, 50*time.Millisecond)

	for _, audiences := range [][]string{{own}, {cloud.AWSAudience, own}, {brokerapi.Audience}, {cloud.AzureAudience}, {""}} {
		_, err := request(w.namespace, short, audiences...)
		assert.ErrorContains(t, err, "only for the audience", "%q", audiences)
	}
	for _, seconds := range []*int64{nil, new(int64(601))} {
		_, err := request(w.namespace, seconds, cloud.AWSAudience)
		assert.ErrorContains(t, err, "at most ten minutes")
	}
	_, err := request("jobcache", short, cloud.AWSAudience)
	require.ErrorContains(t, err, "its own namespace")

	allowed, err := request(w.namespace, short, cloud.AWSAudience)
	require.NoError(t, err)
	config = rest.AnonymousClientConfig(config)
	config.BearerToken = allowed.Status.Token
	_, err = kubernetes.NewForConfigOrDie(config).AuthenticationV1().SelfSubjectReviews().Create(
		t.Context(), &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	assert.ErrorContains(t, err, "Unauthorized")
}
