//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// as returns a client with the token of a service account, which `kubectl create token` makes from args.
func (w *world) as(args ...string) client.Client {
	w.t.Helper()
	config := rest.AnonymousClientConfig(w.Config)
	config.BearerToken = strings.TrimSpace(w.Kubectl(w.t, append([]string{"create", "token"}, args...)...))
	c, err := client.New(config, client.Options{Scheme: w.Client.Scheme()})
	require.NoError(w.t, err)
	return c
}

func TestAgentWritesOnlyItsOwnNodesObjects(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	uri := w.origin.Put("table", []byte("rows"))
	w.jobCache("table", files(uri))
	w.start("mine", "table", sandbox.At("n1"))
	w.start("theirs", "table", sandbox.At("n2"))
	mine, theirs := w.waitRecorded("n1", uri), w.waitRecorded("n2", uri)
	agent := client.NewDryRunClient(w.as("jobcache-agent", "--namespace", sandbox.Release,
		"--bound-object-kind", "Pod", "--bound-object-name", w.Agent(t, "n1").Name))
	ctx := t.Context()
	create := func(name, node string) error {
		entry := &v1alpha1.CacheEntry{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: mine.Spec}
		entry.Spec.NodeName, entry.Spec.Key = node, strings.Repeat("0", 32)
		entry.Name += "." + entry.Spec.Key
		return agent.Create(ctx, entry)
	}
	vouched := &v1alpha1.CacheEntry{ObjectMeta: metav1.ObjectMeta{Annotations: mine.Annotations}, Spec: mine.Spec}
	vouched.Spec.Key = strings.Repeat("0", 32)
	vouched.Name = "n1." + vouched.Spec.Key
	patch := func(node, json string) error {
		return agent.Patch(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}, client.RawPatch("application/merge-patch+json", []byte(json)))
	}

	require.NoError(t, agent.Status().Update(ctx, mine))
	require.NoError(t, agent.Delete(ctx, mine))
	require.NoError(t, create("n1", "n1"))
	require.NoError(t, patch("n1", `{}`))
	for what, err := range map[string]error{
		"read a Secret":           agent.Get(ctx, client.ObjectKey{Namespace: sandbox.Release, Name: "jobcache-tls"}, &corev1.Secret{}),
		"read pins":               agent.List(ctx, &corev1.ConfigMapList{}, client.InNamespace(sandbox.Release)),
		"read JobCaches":          agent.List(ctx, &v1alpha1.JobCacheList{}),
		"report for another node": agent.Status().Update(ctx, theirs),
		"delete another's entry":  agent.Delete(ctx, theirs),
		"create another's entry":  create("n2", "n2"),
		"take another's name":     create("n2", "n1"),
		"vouch for itself":        agent.Create(ctx, vouched),
		"report another's room":   agent.Create(ctx, &v1alpha1.NodeCache{ObjectMeta: metav1.ObjectMeta{Name: "n9"}}),
		"touch another node":      patch("n2", `{}`),
		"label its node":          patch("n1", `{"metadata":{"labels":{"trusted":"yes"}}}`),
		"cordon its node":         patch("n1", `{"spec":{"unschedulable":true}}`),
		"add a taint to its node": patch("n1", `{"spec":{"taints":[{"key":"a","effect":"NoExecute"}]}}`),
	} {
		assert.True(t, apierrors.IsForbidden(err), "%s: %v", what, err)
	}
}

func TestEditorCreatesJobCachesButCannotWriteStatus(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.Kubectl(t, "create", "rolebinding", "editor", "--namespace", w.ns, "--clusterrole", "edit", "--serviceaccount", w.ns+":default")
	editor := w.as("default", "--namespace", w.ns)
	jc := &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: w.ns, Name: "table"}, Spec: files(w.origin.Put("table", nil))}

	require.NoError(t, editor.Create(t.Context(), jc))
	require.NoError(t, editor.Get(t.Context(), client.ObjectKeyFromObject(jc), jc))
	assert.True(t, apierrors.IsForbidden(editor.Status().Update(t.Context(), jc)))
	assert.True(t, apierrors.IsForbidden(editor.List(t.Context(), &v1alpha1.CacheEntryList{})))
}

func TestLoopbackIsDeniedByDefault(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	jc := w.jobCache("own-metrics", files("http://127.0.0.1:8080/metrics"))
	assert.Contains(t, w.waitReason(jc, v1alpha1.ConditionResolved, "AddressDenied"), "sources.deny")
}

func TestSignatureIsNeverShown(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	const signature = "c2lnbmVkLWJ5LW1l"
	uri := w.origin.Put("table", []byte("rows"))
	jc := w.jobCache("signed", withArchives(files(uri+"?X-Amz-Signature="+signature), w.origin.Put("env", []byte("<html>"))+"?sig="+signature))
	pod := w.waiting("BadArchive", "task", "signed", "cat /jobcache/table /jobcache/.jobcache.json", sandbox.At("n1"))
	w.waitReason(jc, v1alpha1.ConditionReady, "BadArchive")
	shown := w.Kubectl(t, "get", "jc", "signed", "--namespace", w.ns, "--output", "jsonpath={.status}") + w.Kubectl(t, "get", "ce", "--output", "yaml")

	archive, _ := packedTree(t, 1)
	w.origin.Put("env", archive)
	read := w.output(pod)
	assert.True(t, strings.HasPrefix(read, "rows"), read)
	assert.Equal(t, w.ns, w.waitRefs("n1", uri, 0).Spec.TenantNamespace)
	shown += read + w.Kubectl(t, "get", "events,pods", "--namespace", w.ns, "--output", "yaml") + w.Kubectl(t, "logs", "--namespace", sandbox.Release, w.Agent(t, "n1").Name)
	for _, controller := range w.Controllers(t) {
		shown += w.Kubectl(t, "logs", "--namespace", sandbox.Release, controller.Name)
	}
	assert.NotContains(t, shown, signature)
}
