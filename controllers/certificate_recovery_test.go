package controllers_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"

	"github.com/jobcache/jobcache/controllers/certificate"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/brokerapi"
)

// It is not parallel, as it replaces the certificate.
func TestTheTLSSecretIsRestored(t *testing.T) {
	tn := anotherTenant(t)
	defer awaitReplicas(t)
	config := webhookConfiguration()
	tn.edit(config, func() {
		config.Labels = map[string]string{"app.kubernetes.io/managed-by": "Helm"}
		config.Annotations = map[string]string{"meta.helm.sh/release-name": "jc", "cert-manager.io/other": "x"}
	})
	strangersCA, _, err := certutil.GenerateSelfSignedCertKey("stranger", nil, nil)
	require.NoError(t, err)

	for name, damage := range map[string]func(*corev1.Secret){
		"emptied":             func(s *corev1.Secret) { s.Data = nil },
		"a broken key":        func(s *corev1.Secret) { s.Data[corev1.TLSPrivateKeyKey] = []byte("x") },
		"a broken CA":         func(s *corev1.Secret) { s.Data["ca.crt"] = []byte("x") },
		"another CA":          func(s *corev1.Secret) { s.Data["ca.crt"] = strangersCA },
		"empty and immutable": func(s *corev1.Secret) { s.Data, s.Immutable = nil, new(true) },
		"deleted":             nil,
	} {
		secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: ownNamespace, Name: certificate.SecretName}}
		if damage == nil {
			tn.remove(secret)
		} else {
			tn.edit(secret, func() { damage(secret) })
		}
		// A replica that has just started knows nothing of the certificates that the others serve.
		started := &certificate.Rotator{Host: loopback, Client: kube.Client{Client: cluster.api, Live: cluster.api, Namespace: ownNamespace}}
		eventually(t, func(c *assert.CollectT) { require.NoError(c, started.Sync(t.Context(), time.Now()), name) })
		require.NoError(t, started.Ready(nil))
		tn.reload(config)
		for _, replica := range cluster.replicas {
			response, err := trusting(config.Webhooks[0].ClientConfig.CABundle).Get(replica + brokerapi.PathWanted)
			require.NoError(t, err, "%s: a running replica stays trusted", name)
			require.NoError(t, response.Body.Close())
		}
		eventually(t, func(c *assert.CollectT) { requireBothServeTheSecret(t, c) })
	}

	// The running replicas, with only the chart's rights, need no help.
	tn.remove(requireBothServeTheSecret(t, t))
	eventually(t, func(c *assert.CollectT) {
		secret := requireBothServeTheSecret(t, c)
		assert.Equal(c, config.Labels, secret.Labels)
		assert.Equal(c, map[string]string{"meta.helm.sh/release-name": "jc"}, secret.Annotations)
	})
}
