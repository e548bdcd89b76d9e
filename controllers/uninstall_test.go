package controllers_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/uninstall"
	"github.com/jobcache/jobcache/internal/content"
)

// It is not parallel, as the check looks at every CacheEntry.
func TestUninstallWaitsForEveryVolume(t *testing.T) {
	tn := anotherTenant(t)
	a := tn.agent()
	ownPods := client.NewNamespacedClient(cluster.api, tn.namespace)
	tn.pod("bystander")
	require.NoError(t, uninstall.Check(t.Context(), ownPods))

	pod := tn.pod("user", namingData, on(a))
	assert.ErrorContains(t, uninstall.Check(t.Context(), ownPods), tn.namespace+"/user; delete them")
	pod.Status.Phase = corev1.PodSucceeded
	require.NoError(t, cluster.api.Status().Update(t.Context(), pod))

	entry := a.report(content.Entry{Key: content.KeyOf("held"), Kind: content.File}, v1alpha1.ReasonCached, "")
	entry.Status.RefCount = 1
	require.NoError(t, cluster.api.Status().Update(t.Context(), entry))
	eventually(t, func(c *assert.CollectT) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.ErrorContains(c, uninstall.Check(ctx, ownPods), a.node.Name+" still reports a mounted volume")
	})
	entry.Status.RefCount = 0
	require.NoError(t, cluster.api.Status().Update(t.Context(), entry))
	assert.NoError(t, uninstall.Check(t.Context(), ownPods))
}

func TestUninstallDeletesOnlyOurRecords(t *testing.T) {
	tn := newTenant(t)
	record := metav1.ObjectMeta{Name: "record", Labels: map[string]string{kube.LabelKind: "any"}}
	ours := []client.Object{
		&corev1.ConfigMap{ObjectMeta: record},
		&corev1.Secret{ObjectMeta: record},
		&appsv1.ControllerRevision{ObjectMeta: record, Data: runtime.RawExtension{Raw: []byte("{}")}},
		&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: controllers.Lease}},
	}
	theirs := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "theirs"}}
	for _, object := range append(ours, theirs) {
		tn.create(object)
	}
	for range 2 {
		require.NoError(t, uninstall.Clean(t.Context(), cluster.api, tn.namespace, controllers.Lease))
	}
	for _, object := range ours {
		tn.awaitGone(object)
	}
	tn.reload(theirs)
}
