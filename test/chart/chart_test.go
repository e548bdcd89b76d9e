package chart

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/sandbox"
)

func podOf(t *testing.T, objects Objects, component string) corev1.PodTemplateSpec {
	t.Helper()
	var workload struct {
		Spec struct{ Template corev1.PodTemplateSpec }
	}
	kind := "DaemonSet"
	if component == "controller" {
		kind = "Deployment"
	}
	objects.Get(t, kind+"/jobcache-"+component, &workload)
	return workload.Spec.Template
}

func TestEachAlertFires(t *testing.T) {
	monitoring, dir := RenderMonitoring(t), t.TempDir()
	cases, err := os.ReadFile("testdata/alerts.yaml")
	require.NoError(t, err)
	for _, rule := range monitoring.Rules {
		assert.Contains(t, string(cases), "alertname: "+rule.Alert+"\n        exp_alerts:\n")
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "rules.json"), monitoring.RuleFile, 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "cases.yaml"), cases, 0o600))
	_, err = sandbox.Run(need.Program(t, "promtool"), "test", "rules", filepath.Join(dir, "cases.yaml"))
	require.NoError(t, err)
}

func TestPodMonitorFindsBothComponents(t *testing.T) {
	monitor, objects := RenderMonitoring(t).PodMonitor, Render(t)
	require.Len(t, monitor.PodMetricsEndpoints, 1)
	for _, component := range []string{"agent", "controller"} {
		pod := podOf(t, objects, component)
		assert.Subset(t, pod.Labels, monitor.Selector.MatchLabels)
		assert.Equal(t, "jobcache", pod.Labels[monitor.JobLabel], "the alerts name this job")
		assert.Contains(t, pod.Spec.Containers[0].Ports, corev1.ContainerPort{Name: monitor.PodMetricsEndpoints[0].Port, ContainerPort: 8080})
	}
}

func TestEachPartOfMonitoringIsOptionalAndTakesLabels(t *testing.T) {
	defaults := Render(t)
	for value, name := range map[string]string{
		"podMonitor": "PodMonitor/jobcache", "prometheusRule": "PrometheusRule/jobcache", "grafanaDashboard": "ConfigMap/jobcache-dashboard",
	} {
		objects := Render(t, "--set", value+".enabled=true", "--set", value+".labels.release=prometheus")
		var object metav1.PartialObjectMetadata
		objects.Get(t, name, &object)
		assert.Equal(t, "prometheus", object.Labels["release"])
		delete(objects, name)
		assert.Equal(t, defaults, objects, "%s changes nothing else", value)
	}
}

func TestPodValuesReachBothComponents(t *testing.T) {
	for _, component := range []string{"agent", "controller"} {
		pod := podOf(t, Render(t, "--set-json", `imagePullSecrets=[{"name": "pull"}]`,
			"--set", "image.repository=example.org/jc,image.tag=v1,image.pullPolicy=Always",
			"--set-json", component+`={"resources": {"limits": {"cpu": "3"}}, "tolerations": [{"key": "gpu", "operator": "Exists"}],
				"nodeSelector": {"pool": "a"}, "priorityClassName": "high", "podLabels": {"team": "b"}, "podAnnotations": {"note": "c"}}`), component)
		container := pod.Spec.Containers[0]
		assert.Equal(t, "example.org/jc:v1", container.Image)
		assert.Equal(t, corev1.PullAlways, container.ImagePullPolicy)
		assert.Equal(t, "3", container.Resources.Limits.Cpu().String())
		assert.Equal(t, []corev1.LocalObjectReference{{Name: "pull"}}, pod.Spec.ImagePullSecrets)
		assert.Contains(t, pod.Spec.Tolerations, corev1.Toleration{Key: "gpu", Operator: corev1.TolerationOpExists})
		assert.Equal(t, "a", pod.Spec.NodeSelector["pool"])
		assert.Equal(t, "high", pod.Spec.PriorityClassName)
		assert.Equal(t, "b", pod.Labels["team"])
		assert.Equal(t, "c", pod.Annotations["note"])
	}
}

func TestOnOpenShiftOnlyTheNodesPodsNameAUser(t *testing.T) {
	objects := Render(t, "--set", "openShift=true")
	for name, object := range objects {
		assert.NotContains(t, string(object), "65532", name)
	}
	var binding rbacv1.RoleBinding
	objects.Get(t, "RoleBinding/jobcache-privileged", &binding)
	for i, name := range []string{"DaemonSet/jobcache-agent", "DaemonSet/jobcache-keeper"} {
		var set appsv1.DaemonSet
		objects.Get(t, name, &set)
		assert.Equal(t, set.Spec.Template.Spec.ServiceAccountName, binding.Subjects[i].Name)
	}
}
