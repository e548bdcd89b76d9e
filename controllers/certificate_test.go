package controllers_test

import (
	"crypto/tls"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/controllers/certificate"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/brokerapi"
)

// requireBothServeTheSecret also requires that they are trusted under the published CA bundle.
func requireBothServeTheSecret(t *testing.T, c require.TestingT) *corev1.Secret {
	secret, config := &corev1.Secret{}, &admissionv1.MutatingWebhookConfiguration{}
	require.NoError(c, cluster.api.Get(t.Context(), client.ObjectKey{Namespace: ownNamespace, Name: certificate.SecretName}, secret))
	require.NoError(c, cluster.api.Get(t.Context(), client.ObjectKey{Name: brokerapi.WebhookConfiguration}, config))
	pair, err := tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
	require.NoError(c, err)
	for _, replica := range cluster.replicas {
		response, err := trusting(config.Webhooks[0].ClientConfig.CABundle).Get(replica + brokerapi.PathWanted)
		require.NoError(c, err)
		require.NoError(c, response.Body.Close())
		require.True(c, pair.Leaf.Equal(response.TLS.PeerCertificates[0]))
	}
	return secret
}

// It is not parallel, as it breaks the webhook for a while.
func TestTheCertificateIsSharedRenewedAndRepublished(t *testing.T) {
	tn := anotherTenant(t)
	defer awaitReplicas(t)
	first := requireBothServeTheSecret(t, t)

	another := &certificate.Rotator{Host: loopback, Client: kube.Client{Client: cluster.api, Live: cluster.api, Namespace: ownNamespace}}
	require.Error(t, another.Ready(nil))
	require.NoError(t, another.Sync(t.Context(), time.Now()))
	require.NoError(t, another.Ready(nil))
	assert.Equal(t, first.Data, requireBothServeTheSecret(t, t).Data, "a new replica takes the certificate that is there")

	// A conflict only means that a replica published the new CA first.
	require.NoError(t, kube.IgnoreStale(another.Sync(t.Context(), time.Now().AddDate(0, 11, 0))))
	config := webhookConfiguration()
	tn.reload(config)
	for _, replica := range cluster.replicas {
		response, err := trusting(config.Webhooks[0].ClientConfig.CABundle).Get(replica + brokerapi.PathWanted)
		require.NoError(t, err, "a replica that has not switched yet is still trusted")
		require.NoError(t, response.Body.Close())
	}

	tn.edit(config, func() { config.Webhooks[0].ClientConfig.CABundle = nil })
	eventually(t, func(c *assert.CollectT) {
		assert.NotEqual(c, first.Data[corev1.TLSCertKey], requireBothServeTheSecret(t, c).Data[corev1.TLSCertKey])
	})
}
