package sandbox

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// RunPod creates a pod, waits until it has succeeded, and returns its log.
func (c *Cluster) RunPod(t testing.TB, pod *corev1.Pod) string {
	t.Helper()
	c.Create(t, pod)
	c.WaitPhase(t, pod, corev1.PodSucceeded)
	return c.Logs(t, pod)
}

// StartPod creates a pod, waits until it runs, and returns it.
func (c *Cluster) StartPod(t testing.TB, pod *corev1.Pod) *corev1.Pod {
	t.Helper()
	c.Create(t, pod)
	c.WaitPhase(t, pod, corev1.PodRunning)
	return pod
}

// JobPods returns the pods that a Job has now.
func (c *Cluster) JobPods(t testing.TB, job *batchv1.Job) []corev1.Pod {
	t.Helper()
	var pods corev1.PodList
	require.NoError(t, c.Client.List(context.Background(), &pods, client.InNamespace(job.Namespace),
		client.MatchingLabels{batchv1.ControllerUidLabel: string(job.UID)}))
	return pods.Items
}

// Logs returns what a pod's first container has printed, once it has started.
func (c *Cluster) Logs(t testing.TB, pod *corev1.Pod) string {
	t.Helper()
	return c.WaitLog(t, pod, "")
}

func (c *Cluster) readLog(ctx context.Context, pod *corev1.Pod) (string, error) {
	options := &corev1.PodLogOptions{Container: pod.Spec.Containers[0].Name}
	log, err := c.Clientset.CoreV1().Pods(pod.Namespace).GetLogs(pod.Name, options).DoRaw(ctx)
	return string(log), err
}

// Exec runs a script under `sh -e` in a pod's first container, and returns its standard output.
func (c *Cluster) Exec(t testing.TB, pod *corev1.Pod, script string) string {
	t.Helper()
	output, err := c.TryExec(pod, script)
	require.NoError(t, err)
	return output
}

// TryExec is Exec for a script that may fail.
func (c *Cluster) TryExec(pod *corev1.Pod, script string) (string, error) {
	return Run("kubectl", "exec", "--namespace", pod.Namespace, pod.Name, "--container", pod.Spec.Containers[0].Name,
		"--", "sh", "-ec", script)
}
