package sandbox

import (
	"context"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

// Namespace makes a namespace, with labels if given, that is deleted when the test ends.
// If the test fails, it first logs the namespace's pods and events, and what jobcache logged meanwhile.
func (c *Cluster) Namespace(t testing.TB, labels ...map[string]string) string {
	t.Helper()
	prefix := notInName.ReplaceAllString(strings.ToLower(t.Name()), "-")
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: prefix[:min(len(prefix), 40)] + "-"}}
	for _, more := range labels {
		namespace.Labels = merged(namespace.Labels, more)
	}
	c.Create(t, namespace)
	t.Cleanup(func() {
		if t.Failed() {
			dump(t, namespace.Name, namespace.CreationTimestamp.Time)
		}
		assert.NoError(t, client.IgnoreNotFound(c.Client.Delete(context.Background(), namespace)))
	})
	Eventually(t, "the default service account", func(ctx context.Context) error {
		return c.Client.Get(ctx, client.ObjectKey{Namespace: namespace.Name, Name: "default"}, &corev1.ServiceAccount{})
	})
	return namespace.Name
}

func dump(t testing.TB, namespace string, since time.Time) {
	t.Helper()
	for _, args := range [][]string{
		{"get", "pods", "--namespace", namespace, "--output", "wide"},
		{"get", "jobcaches,cacheentries", "--namespace", namespace, "--output", "wide"},
		{"events", "--namespace", namespace},
		{"logs", "--namespace", namespace, "--selector", "!no-such-label", "--prefix", "--tail", "20", "--ignore-errors"},
		{"get", "pods", "--namespace", Release, "--output", "wide"},
		{"logs", "--namespace", Release, "--selector", nameLabel + "=" + Release, "--prefix", "--tail", "100", "--ignore-errors",
			"--since-time", since.Format(time.RFC3339)},
	} {
		output, err := Run("kubectl", append(args, "--request-timeout", "10s")...)
		if err != nil {
			t.Log(err)
			continue
		}
		t.Logf("kubectl %s\n%s", strings.Join(args, " "), output)
	}
}

// Create creates objects, and updates each with the API server's answer.
func (c *Cluster) Create(t testing.TB, objects ...client.Object) {
	t.Helper()
	for _, object := range objects {
		require.NoError(t, c.Client.Create(context.Background(), object))
	}
}

// Delete deletes objects with their dependents, and waits until the objects themselves are gone.
func (c *Cluster) Delete(t testing.TB, objects ...client.Object) {
	t.Helper()
	for _, object := range objects {
		err := c.Client.Delete(context.Background(), object, client.PropagationPolicy(metav1.DeletePropagationBackground))
		require.NoError(t, client.IgnoreNotFound(err))
	}
	for _, object := range objects {
		c.WaitGone(t, object)
	}
}
