//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/jobcache/jobcache/test/daemon"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestLauncherJobSetGetsOneVersion(t *testing.T) {
	t.Parallel()
	l := startLauncher(t, "jobset")
	job := batchv1.JobTemplateSpec{Spec: batchv1.JobSpec{BackoffLimit: new(int32(0)), Template: l.podTemplate(corev1.RestartPolicyNever)}}
	l.launch("jobset.x-k8s.io/v1alpha2", "JobSet", map[string]any{
		"failurePolicy": map[string]any{"maxRestarts": 1},
		"replicatedJobs": []map[string]any{
			{"name": "launcher", "template": job},
			{"name": "workers", "template": job, "replicas": 2, "dependsOn": []map[string]any{{"name": "launcher", "status": "Ready"}}},
		},
	})
	first := l.changeSourceAfterFirstPod()
	pods := l.expectPods("at first", 3, "one", nil)

	l.exit(first, 1)
	pods = l.expectPods("after a restart", 3, "one", pods)

	l.patchSpec(`{"suspend": true}`)
	l.outlastRetentionWithNoPod()
	l.patchSpec(`{"suspend": false}`)
	pods = l.expectPods("after it was suspended", 3, "one", pods)

	for i := range pods {
		l.exit(&pods[i], 0)
	}
	l.waitPins("its pins to go", func(pins []sandbox.Pin) bool { return len(pins) == 0 })
	assert.NoError(t, l.Client.Get(t.Context(), client.ObjectKeyFromObject(l.workload), l.workload), "it has finished, and still exists")
}

func TestLauncherLeaderWorkerSetGetsOneVersion(t *testing.T) {
	t.Parallel()
	l := startLauncher(t, "lws")
	l.launch("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", map[string]any{
		"startupPolicy": "LeaderReady",
		"leaderWorkerTemplate": map[string]any{
			"size": 3, "restartPolicy": "RecreateGroupOnPodRestart", "workerTemplate": l.podTemplate(corev1.RestartPolicyAlways),
		},
	})
	leader := l.changeSourceAfterFirstPod()
	pods := l.expectPods("at first", 3, "one", nil)

	l.Delete(t, &pods[slices.IndexFunc(pods, func(pod corev1.Pod) bool { return pod.UID != leader.UID })])
	pods = l.expectPods("after its group was recreated", 3, "one", pods)

	l.patchSpec(`{"replicas": 0}`)
	l.outlastRetentionWithNoPod()
	l.patchSpec(`{"replicas": 1}`)
	pods = l.expectPods("after it was scaled to zero", 3, "one", pods)

	l.patchSpec(`{"leaderWorkerTemplate": {"workerTemplate": {"metadata": {"annotations": {"example.org/release": "2"}}}}}`)
	l.expectPods("with a new template", 3, "two", pods)

	l.Delete(t, l.workload)
	l.waitPins("its pins to go", func(pins []sandbox.Pin) bool { return len(pins) == 0 })
}

// realLauncher is a namespace in which a launcher's own controllers run one workload over the JobCache "model".
type realLauncher struct {
	*world
	workload *unstructured.Unstructured
}

// startLauncher installs a launcher's CRD, and runs its controllers and webhooks, until the test ends.
func startLauncher(t *testing.T, name string) *realLauncher {
	l := &realLauncher{world: newWorld(t)}
	program, err := exec.LookPath(sandbox.RepositoryPath("bin/launchers/controllers"))
	if err != nil {
		need.Missing(t, "the launchers that hack/launchers builds")
	}

	// The workload's pin must outlast its short retention. A pod of another JobCache keeps the old bytes on a node.
	spec := files(l.origin.Put("model", []byte("one")))
	spec.Retention = &metav1.Duration{Duration: time.Second}
	l.jobCache("model", spec)
	l.jobCache("other", spec)
	l.start("holder", "other")

	manifests := filepath.Join(filepath.Dir(program), name)
	crds := envtest.CRDInstallOptions{Paths: []string{filepath.Join(manifests, "crd.yaml")}, ErrorIfPathMissing: true, MaxTime: sandbox.Timeout}
	_, err = envtest.InstallCRDs(l.Config, crds)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, envtest.UninstallCRDs(l.Config, crds)) })

	webhooks := envtest.WebhookInstallOptions{Paths: []string{filepath.Join(manifests, "webhooks.yaml")}, LocalServingHost: sandbox.Address}
	require.NoError(t, webhooks.PrepWithoutInstalling())
	t.Cleanup(func() { assert.NoError(t, webhooks.Cleanup()) })
	daemon.Run(t, exec.Command(program, "--launcher", name, "--namespace", l.ns, "--host", sandbox.Address,
		"--port", strconv.Itoa(webhooks.LocalServingPort), "--cert-dir", webhooks.LocalServingCertDir), func() bool { return true })
	// Only the mutating ones affect pods. Under this name they run after jobcache's, as they do when installed for real.
	mutating := webhooks.MutatingWebhooks[0]
	mutating.Name = name + "-" + l.ns
	for i := range mutating.Webhooks {
		mutating.Webhooks[i].NamespaceSelector = &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: l.ns}}
	}
	l.Create(t, mutating)
	t.Cleanup(func() { l.Delete(t, mutating) })
	return l
}

// podTemplate is for pods that print the model, become ready once the source has changed, and run until exit is called.
func (l *realLauncher) podTemplate(restart corev1.RestartPolicy) corev1.PodTemplateSpec {
	pod := l.pod("", "model", `trap 'exit 0' TERM; mkfifo /tmp/exit; echo "$(cat /jobcache/model)"
		(read -r status </tmp/exit; exit "$status") & wait $!`, sandbox.Label("launched", "yes"))
	changed, err := url.Parse(l.origin.URL("changed"))
	require.NoError(l.t, err)
	pod.Spec.RestartPolicy = restart
	pod.Spec.Containers[0].ReadinessProbe = &corev1.Probe{PeriodSeconds: 1, ProbeHandler: corev1.ProbeHandler{
		HTTPGet: &corev1.HTTPGetAction{Host: changed.Hostname(), Port: intstr.Parse(changed.Port()), Path: changed.Path},
	}}
	return corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels}, Spec: pod.Spec}
}

func (l *realLauncher) exit(pod *corev1.Pod, status int) {
	l.t.Helper()
	// The container may end before kubectl does, so what counts is the pod's phase.
	_, _ = l.TryExec(pod, fmt.Sprintf("echo %d >/tmp/exit", status))
	if status == 0 {
		l.WaitPhase(l.t, pod, corev1.PodSucceeded)
	}
}

// launch creates the workload, as soon as the launcher's webhook answers.
func (l *realLauncher) launch(apiVersion, kind string, spec map[string]any) {
	l.t.Helper()
	l.workload = &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": apiVersion, "kind": kind, "metadata": map[string]any{"namespace": l.ns, "name": "run"}, "spec": spec,
	}}
	sandbox.Eventually(l.t, "the "+kind+" to be admitted", func(ctx context.Context) error { return l.Client.Create(ctx, l.workload) })
}

func (l *realLauncher) patchSpec(spec string) {
	l.t.Helper()
	require.NoError(l.t, l.Client.Patch(l.t.Context(), l.workload, client.RawPatch(types.MergePatchType, []byte(`{"spec": `+spec+`}`))))
}

// changeSourceAfterFirstPod returns that pod. The launcher creates the others only once it is ready, after the change.
func (l *realLauncher) changeSourceAfterFirstPod() *corev1.Pod {
	l.t.Helper()
	pods := l.expectPods("before the source changed", 1, "one", nil)
	l.origin.Put("model", []byte("two"))
	l.origin.Put("changed", nil)
	return &pods[0]
}

// expectPods waits until the workload has exactly count pods, all running and none of them old, and checks their version.
func (l *realLauncher) expectPods(when string, count int, version string, old []corev1.Pod) []corev1.Pod {
	l.t.Helper()
	var pods corev1.PodList
	sandbox.Eventually(l.t, fmt.Sprintf("%d new pods %s", count, when), func(ctx context.Context) error {
		pods = corev1.PodList{}
		if err := l.Client.List(ctx, &pods, client.InNamespace(l.ns), client.HasLabels{"launched"}); err != nil {
			return err
		}
		for _, pod := range pods.Items {
			isOld := slices.ContainsFunc(old, func(other corev1.Pod) bool { return other.UID == pod.UID })
			if isOld || pod.Status.Phase != corev1.PodRunning {
				return fmt.Errorf("%s is %s (old: %t)", pod.Name, pod.Status.Phase, isOld)
			}
		}
		if len(pods.Items) != count {
			return fmt.Errorf("there are %d", len(pods.Items))
		}
		return nil
	})
	for _, pod := range pods.Items {
		assert.Equal(l.t, version+"\n", l.WaitLog(l.t, &pod, "\n"), "%s %s", pod.Name, when)
	}
	return pods.Items
}

// outlastRetentionWithNoPod waits until the workload has no pod, and then until a job that ends later has lost its pin.
func (l *realLauncher) outlastRetentionWithNoPod() {
	l.t.Helper()
	l.expectPods("to be left", 0, "", nil)
	later := l.pod("later", "model", "cat /jobcache/model")
	assert.Equal(l.t, "two", l.RunPod(l.t, later))
	l.Delete(l.t, later)
	l.waitPins("the later job's pin to go", func(pins []sandbox.Pin) bool {
		return !slices.ContainsFunc(pins, func(pin sandbox.Pin) bool { return pin.Job.Name == later.Name })
	})
}

func (l *realLauncher) waitPins(what string, ok func([]sandbox.Pin) bool) {
	l.t.Helper()
	sandbox.Eventually(l.t, what, func(ctx context.Context) error {
		pins, err := l.Pins(ctx, l.ns, "model")
		if err == nil && !ok(pins) {
			return fmt.Errorf("the pins are %v", pins)
		}
		return err
	})
}
