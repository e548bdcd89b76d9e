package doctor

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/plugin/agents"
)

const defaultKubeletDir = "/var/lib/kubelet"

// flagsOf returns the values of each flag of one of the chart's pods, whose own container is named after its component.
func flagsOf(pod *corev1.Pod) url.Values {
	flags := url.Values{}
	for _, container := range pod.Spec.Containers {
		if container.Name != pod.Labels["app.kubernetes.io/component"] {
			continue
		}
		for _, arg := range container.Args {
			name, value, _ := strings.Cut(arg, "=")
			flags.Add(name, value)
		}
	}
	return flags
}

// otherKubeletDir returns the kubeletDir for a node whose distribution does not use the default, if the agent there has
// the default and it does not work.
func otherKubeletDir(node *corev1.Node, agent *corev1.Pod) string {
	switch {
	case flagsOf(agent).Get("--kubelet-dir") != defaultKubeletDir:
	// MicroK8s links the default to its own directory, so the agent gets ready, and then can mount nothing.
	case node.Labels["microk8s.io/cluster"] == "true":
		return "/var/snap/microk8s/common/var/lib/kubelet"
	// k0s can be told to use the default.
	case strings.Contains(node.Status.NodeInfo.KubeletVersion, "+k0s") && !agents.Ready(agent):
		return "/var/lib/k0s/kubelet"
	}
	return ""
}

// hostPathFixes says which chart value decides each of the agent's hostPath volumes, by the start of the volume's name.
var hostPathFixes = map[string]string{
	"disk-":      "set the chart's cache.disks to a directory on a filesystem that these nodes can write",
	"kubelet":    "set the chart's kubeletDir to kubelet's --root-dir",
	"keeper":     "make /run/jobcache on these nodes, or set the chart's onDemand.enabled to false",
	"read-ahead": "set the chart's onDemand.enabled to false",
}

// hosts names the chart value to set where a node's directories are not the usual ones.
func (d *doctor) hosts(ctx context.Context) (string, error) {
	pods, err := agents.Pods(ctx, d.Client, "agent")
	if err != nil {
		return "", err
	}
	var nodes corev1.NodeList
	if err := d.Client.List(ctx, &nodes); err != nil {
		return "", err
	}
	if len(pods) == 0 {
		d.note(Skipped, "there is no agent", "")
		return "", nil
	}
	unmounted, err := d.unmountedVolumes(ctx, pods[0].Namespace)
	if err != nil {
		return "", err
	}
	nodesWith, fixes, agentOn := map[string][]string{}, map[string]string{}, byNode(pods)
	add := func(node, problem, fix string) {
		nodesWith[problem], fixes[problem] = append(nodesWith[problem], node), fix
	}
	for _, node := range nodes.Items {
		agent := agentOn[node.Name]
		if agent == nil {
			continue
		}
		if dir := otherKubeletDir(&node, agent); dir != "" {
			add(node.Name, "kubelet's directory is "+dir, "set the chart's kubeletDir to "+dir)
		}
		for _, volume := range agent.Spec.Volumes {
			if volume.HostPath != nil && agent.Status.Phase == corev1.PodPending && unmounted[podVolume{agent.UID, volume.Name}] {
				add(node.Name, "kubelet cannot make or use "+volume.HostPath.Path, hostPathFixes[strings.TrimRight(volume.Name, "0123456789")])
			}
		}
	}
	for _, problem := range slices.Sorted(maps.Keys(nodesWith)) {
		d.noteAll(Failed, problem, nodesWith[problem], fixes[problem])
	}
	return "none is known to need other directories", nil
}

type podVolume struct {
	pod  types.UID
	name string
}

// unmountedVolumes returns the volumes that kubelet has failed to set up.
func (d *doctor) unmountedVolumes(ctx context.Context, namespace string) (map[podVolume]bool, error) {
	var events corev1.EventList
	err := d.Client.List(ctx, &events, client.InNamespace(namespace), client.MatchingFields{"reason": "FailedMount"})
	failed := map[podVolume]bool{}
	for _, event := range events.Items {
		var volume string
		if _, err := fmt.Sscanf(event.Message, "MountVolume.SetUp failed for volume %q", &volume); err == nil {
			failed[podVolume{event.InvolvedObject.UID, volume}] = true
		}
	}
	return failed, err
}
