package controllers_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/chart"
)

// installLateMutation sends the tenant's pods through the chart's second mutating configuration, at server.
func (tn *tenant) installLateMutation(server string) {
	config := &admissionv1.MutatingWebhookConfiguration{}
	chart.Render(tn).Get(tn, "MutatingWebhookConfiguration/zz-jobcache", config)
	config.Name += "-" + tn.namespace
	for i := range config.Webhooks {
		webhook := &config.Webhooks[i]
		address := server + *webhook.ClientConfig.Service.Path
		webhook.ClientConfig = admissionv1.WebhookClientConfig{URL: &address, CABundle: cluster.caBundle}
		webhook.NamespaceSelector = &metav1.LabelSelector{
			MatchLabels: map[string]string{corev1.LabelMetadataName: tn.namespace},
		}
	}
	require.NoError(tn, cluster.api.Create(tn.Context(), config))
}

// admitWith returns a pod with these volumes, as the API server would store it.
func (tn *tenant) admitWith(volumes ...corev1.Volume) (*corev1.Pod, error) {
	pod := newPod("pod")
	pod.Namespace, pod.Spec.Volumes = tn.namespace, volumes
	return pod, cluster.api.Create(tn.Context(), pod, client.DryRunAll)
}

func volumeOfDriver(driver string, readOnly *bool) corev1.Volume {
	return corev1.Volume{Name: "mine", VolumeSource: corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{
		Driver: driver, ReadOnly: readOnly, VolumeAttributes: map[string]string{v1alpha1.AttributeJobCache: "data"},
	}}}
}

func TestAVolumeThatAPodNamesItselfIsReadOnlyAndNotBackedUp(t *testing.T) {
	tn := newTenant(t)
	tn.installLateMutation(cluster.replicas[0])
	for _, readOnly := range []*bool{nil, new(false), new(true)} {
		eventually(t, func(c *assert.CollectT) {
			pod, err := tn.admitWith(volumeOfDriver(v1alpha1.DriverName, readOnly), corev1.Volume{Name: "scratch"})
			require.NoError(c, err)
			assert.Equal(c, new(true), pod.Spec.Volumes[0].CSI.ReadOnly)
			assert.Equal(c, map[string]string{"backup.velero.io/backup-volumes-excludes": "mine"}, pod.Annotations)
		})
	}
}

func TestOnlyAWritableCacheVolumeNeedsTheController(t *testing.T) {
	tn := newTenant(t)
	broken := httptest.NewTLSServer(http.NotFoundHandler())
	defer broken.Close()
	tn.installLateMutation(broken.URL)
	eventually(t, func(c *assert.CollectT) {
		_, err := tn.admitWith(volumeOfDriver(v1alpha1.DriverName, nil))
		require.ErrorContains(c, err, "failed calling webhook")
	})
	for name, volumes := range map[string][]corev1.Volume{
		"no volume":      nil,
		"an emptyDir":    {{Name: "scratch"}},
		"another driver": {volumeOfDriver("example.org", nil)},
		"read-only":      {volumeOfDriver(v1alpha1.DriverName, new(true))},
	} {
		_, err := tn.admitWith(volumes...)
		assert.NoError(t, err, name)
	}
}
