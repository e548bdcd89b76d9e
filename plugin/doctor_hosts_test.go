package plugin_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestDoctorNamesTheValueForAHost(t *testing.T) {
	u := newUser(t)
	for name, c := range map[string]struct {
		kubelet, kubeletDir, unmounted string
		labels                         map[string]string
		ready                          bool
	}{
		"microk8s":     {labels: map[string]string{"microk8s.io/cluster": "true"}, kubeletDir: "/var/lib/kubelet", ready: true},
		"microk8s-set": {labels: map[string]string{"microk8s.io/cluster": "true"}, kubeletDir: "/var/snap/microk8s/common/var/lib/kubelet", ready: true},
		"k0s":          {kubelet: "v1.34.1+k0s", kubeletDir: "/var/lib/kubelet"},
		"k0s-moved":    {kubelet: "v1.34.1+k0s", kubeletDir: "/var/lib/kubelet", ready: true},
		"read-only":    {kubeletDir: "/var/lib/kubelet", unmounted: "disk-10"},
		"recovered":    {kubeletDir: "/var/lib/kubelet", unmounted: "disk-10", ready: true},
	} {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: c.labels}}
		node.Status.NodeInfo.KubeletVersion = c.kubelet
		agent := &corev1.Pod{ObjectMeta: u.named("agent-" + name), Spec: corev1.PodSpec{
			NodeName: name, Containers: []corev1.Container{{Name: "agent", Image: "jobcache", Args: []string{"--kubelet-dir=" + c.kubeletDir}}},
			Volumes: []corev1.Volume{{Name: "disk-10", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/data"}}}},
		}}
		agent.Labels = map[string]string{"app.kubernetes.io/name": "jobcache", "app.kubernetes.io/component": "agent"}
		u.create(node, agent)
		if c.ready {
			u.setStatus(agent, func() {
				agent.Status.Phase = corev1.PodRunning
				agent.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
			})
		}
		if c.unmounted != "" {
			u.create(&corev1.Event{
				ObjectMeta: u.named(name), Reason: "FailedMount",
				InvolvedObject: corev1.ObjectReference{Kind: "Pod", Namespace: agent.Namespace, Name: agent.Name, UID: agent.UID},
				Message:        fmt.Sprintf("MountVolume.SetUp failed for volume %q : mkdir /data: read-only file system", c.unmounted),
			})
		}
	}
	command := u.start("doctor")
	assert.ErrorContains(t, command.wait(), "fault")
	assert.Regexp(t, `Failed +Hosts +kubelet cannot make or use /data: read-only
 *Fix: set the chart's cache.disks .*
Failed +Hosts +kubelet's directory is /var/lib/k0s/kubelet: k0s
 *Fix: set the chart's kubeletDir to /var/lib/k0s/kubelet
Failed +Hosts +kubelet's directory is /var/snap/microk8s/common/var/lib/kubelet: microk8s
`, command.out.raw())
}

func TestDoctorLiveSaysWhatItLacks(t *testing.T) {
	u := newUser(t)
	assert.ErrorContains(t, u.fails("doctor", "--node", "n1"), "add --live")
	assert.ErrorContains(t, u.fails("doctor", "--live", "--timeout", "0"), "at least 1s")
	command := u.start(append([]string{"doctor", "--live"}, u.editor())...)
	assert.ErrorContains(t, command.wait(), "fault")
	assert.Regexp(t, `Failed +Live .*forbidden`, command.out.raw(), "a check that was asked for is not skipped")
}
