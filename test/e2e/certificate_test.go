//go:build e2e

package e2e

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// deleteTLSSecret deletes it, calls meanwhile, and waits until a controller has made it anew.
func (w *world) deleteTLSSecret(meanwhile func()) {
	w.t.Helper()
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: sandbox.Release, Name: "jobcache-tls"}}
	w.Delete(w.t, secret)
	meanwhile()
	sandbox.Eventually(w.t, "the Secret to come back", func(ctx context.Context) error {
		if err := w.Client.Get(ctx, client.ObjectKeyFromObject(secret), secret); err != nil || len(secret.Data) > 0 {
			return err
		}
		return errors.New("it is empty")
	})
}

func TestTLSSecretIsDeletedWithTheControllers(t *testing.T) {
	w, other := newWorld(t), newWorld(t)
	uri := w.origin.Put("table", []byte(w.ns))
	w.jobCache("table", files(uri))
	w.run("warm", "table", "true", sandbox.At("n1"))
	w.waitRefs("n1", uri, 0)
	other.webServer("minio", "hers", 80)
	other.minioService("minio", corev1.ServiceSpec{})

	installed.usual = false
	w.deleteTLSSecret(func() {
		w.Kubectl(t, "delete", "pods", "--namespace", sandbox.Release, "--selector", "app.kubernetes.io/component=controller")
	})
	w.WaitReady(t)
	w.waitAdmitting("table")
	assert.Equal(t, w.ns, w.run("cold", "table", "cat /jobcache/table", sandbox.At("n2")))
	// A node that has yet to reach a new controller still has its old certificate, and the origin stands in for it.
	sandbox.Eventually(t, "peers to trust each other again", func(context.Context) error {
		if w.waitRefs("n2", uri, 0).Status.FetchedFrom == v1alpha1.FetchedFromPeer {
			return nil
		}
		w.purge(uri, "n2")
		w.Delete(t, w.start("again", "table", sandbox.At("n2")))
		return errors.New("it came from the origin")
	})

	// The upgrade is also the test of this value.
	w.reinstall(sandbox.Values{"sources": sandbox.Values{"namespaces": []string{other.ns}}})
	shared := "http://minio." + other.ns + "/x"
	w.jobCache("shared", files(shared))
	assert.Equal(t, "hers", w.run("shared", "shared", "cat /jobcache/x", sandbox.At("n1")))
	assert.Empty(t, w.waitRefs("n1", shared, 0).Spec.TenantNamespace)
}
