package plugin_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

func TestDoctorListsTheJobCachesThatReachAnotherNamespace(t *testing.T) {
	u, other, open := newUser(t), newUser(t), newUser(t)
	controller := &corev1.Pod{ObjectMeta: open.named("controller"), Spec: corev1.PodSpec{Containers: []corev1.Container{{
		Name: "controller", Image: "jobcache",
		Args: []string{"controller", "--source-namespace=" + open.namespace, "--allow=named." + other.namespace + ".svc"},
	}}}}
	controller.Labels = map[string]string{"app.kubernetes.io/name": "jobcache", "app.kubernetes.io/component": "controller"}
	service := func(owner *user, name string) *corev1.Service {
		return &corev1.Service{ObjectMeta: owner.named(name), Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}}}
	}
	theirs, theirName := service(other, "minio"), "minio."+other.namespace+".svc.cluster.local"
	u.create(controller, theirs, service(u, "minio"), service(open, "minio"), service(other, "named"), service(other, "base"),
		&corev1.Service{ObjectMeta: u.named("alias"), Spec: corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: theirName}},
		&corev1.Secret{ObjectMeta: u.named("s3"), StringData: map[string]string{"AWS_ENDPOINT_URL": "http://" + theirName}},
		&corev1.Secret{ObjectMeta: open.named("jobcache-sources"), StringData: map[string]string{"baseURI": "http://base." + other.namespace}})
	affected := map[string]string{
		"by-name": "http://me:hunter2@" + theirName + "/x", "by-address": "http://" + theirs.Spec.ClusterIP + "/x",
		"by-alias": "http://alias/x", "by-secret": "s3://bucket/x", "hdfs": "hdfs://pod.minio." + other.namespace + "/x",
	}
	unaffected := map[string]string{
		"own": "http://minio/x", "outside": "https://example.org/x", "open": "http://minio." + open.namespace + "/x",
		"allowed": "http://named." + other.namespace + ".svc/x", "base": "/x",
	}
	for _, uris := range []map[string]string{affected, unaffected} {
		for name, uri := range uris {
			item := v1alpha1.Item{URI: uri, SecretRef: &v1alpha1.SecretReference{Name: "s3"}}
			u.create(&v1alpha1.JobCache{ObjectMeta: u.named(name), Spec: v1alpha1.JobCacheSpec{Files: []v1alpha1.File{{Item: item}}}})
		}
	}
	redirected := u.resolved("redirected", "a")
	u.setStatus(redirected, func() {
		redirected.Status.Conditions[0] = u.condition(v1alpha1.ConditionReady, "AddressDenied", "add it to sources.namespaces", false, 1)
	})

	found := other.findings()
	for name := range affected {
		assert.Contains(t, found, fmt.Sprintf("%s/%s (", u.namespace, name))
	}
	for name := range unaffected {
		assert.NotContains(t, found, u.namespace+"/"+name)
	}
	assert.Contains(t, found, u.namespace+"/redirected")
	assert.NotContains(t, found, "hunter2")
	assert.Contains(t, u.findings(u.editor()), "another namespace: "+u.namespace+"/redirected\n")
}
