package pin

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/job"
)

// A running job must find its pin after an upgrade. If this fails, the change needs a new format, not a new golden file.
func TestAPinKeepsItsFormatAndName(t *testing.T) {
	golden, err := os.ReadFile("testdata/v1/pin.json")
	require.NoError(t, err)
	pin, err := Decode(&corev1.ConfigMap{Data: map[string]string{"pin.json": string(golden)}})
	require.NoError(t, err)
	written, err := json.Marshal(pin)
	require.NoError(t, err)
	assert.JSONEq(t, string(golden), string(written))

	podJob, err := job.Launchers{}.Identify(t.Context(), kube.Client{}, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
		Namespace: "team", Labels: map[string]string{"controller-revision-hash": "web-1"},
		OwnerReferences: []metav1.OwnerReference{{Kind: "StatefulSet", Name: "web", UID: "uid", Controller: new(true)}},
	}}, nil)
	require.NoError(t, err)
	assert.Equal(t, pin.Job, podJob)
	assert.Equal(t, "pin-d73d808b98943b440b918e202fac53f2", objectName(podJob, pin.JobCache))

	_, err = Decode(&corev1.ConfigMap{Data: map[string]string{"pin.json": strings.Replace(string(golden), `"format": 1`, `"format": 2`, 1)}})
	assert.ErrorContains(t, err, "has format 2")
}
