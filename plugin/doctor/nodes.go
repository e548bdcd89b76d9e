package doctor

import (
	"context"
	"fmt"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/plugin/agents"
	"github.com/jobcache/jobcache/plugin/session"
)

func byNode(pods []corev1.Pod) map[string]*corev1.Pod {
	found := map[string]*corev1.Pod{}
	for i, pod := range pods {
		found[pod.Spec.NodeName] = &pods[i]
	}
	return found
}

func (d *doctor) agents(ctx context.Context) (string, error) {
	pods, err := agents.Pods(ctx, d.Client, "agent")
	if err != nil {
		return "", err
	}
	if len(pods) == 0 {
		d.note(Failed, "there is none", install+"; if it is installed, "+
			"let its namespace admit privileged pods with the label pod-security.kubernetes.io/enforce=privileged")
		return "", nil
	}
	var nodes corev1.NodeList
	var drivers storagev1.CSINodeList
	if err := d.Client.List(ctx, &nodes); err != nil {
		return "", err
	}
	if err := d.Client.List(ctx, &drivers); err != nil {
		return "", err
	}
	registered := map[string]bool{}
	for _, node := range drivers.Items {
		registered[node.Name] = job.HasDriver(&node)
	}
	var without, old, unregistered []string
	agentOn := byNode(pods)
	for _, node := range nodes.Items {
		switch agent := agentOn[node.Name]; {
		case node.Status.NodeInfo.OperatingSystem == string(corev1.Windows):
		case agent == nil:
			without = append(without, node.Name)
		case olderThan(node.Status.NodeInfo.KernelVersion, 5, 12):
			old = append(old, node.Name)
		case agents.Ready(agent) && !registered[node.Name]:
			unregistered = append(unregistered, node.Name)
		}
	}
	d.noteUnready(Failed, pods)
	d.noteAll(Failed, "Linux is older than 5.12", old,
		"upgrade these nodes, or leave them out with the chart's agent.nodeSelector")
	d.noteAll(Failed, "kubelet does not know the driver", unregistered,
		"set the chart's kubeletDir to kubelet's --root-dir")
	d.noteAll(Warning, "nodes without one, where a labelled pod would wait", without,
		"widen the chart's agent.nodeSelector and agent.tolerations, or keep such pods off these nodes")
	return "ready, and known to kubelet, on " + session.Count(len(pods), "node", "nodes"), nil
}

func (d *doctor) keepers(ctx context.Context) (string, error) {
	var sets appsv1.DaemonSetList
	if err := d.Client.List(ctx, &sets, agents.Ours); err != nil {
		return "", err
	}
	if !slices.ContainsFunc(sets.Items, func(set appsv1.DaemonSet) bool { return set.Name == "jobcache-keeper" }) {
		return "none, so no item can be read on demand", nil
	}
	keepers, err := agents.Pods(ctx, d.Client, "keeper")
	if err != nil {
		return "", err
	}
	agentPods, err := agents.Pods(ctx, d.Client, "agent")
	if err != nil {
		return "", err
	}
	keeperOn := byNode(keepers)
	without := slices.DeleteFunc(slices.Sorted(maps.Keys(byNode(agentPods))), func(node string) bool {
		return node == "" || keeperOn[node] != nil
	})
	d.noteUnready(Warning, keepers)
	d.noteAll(Warning, "nodes without one, where on-demand reads would not outlast the agent", without,
		"read the events of the DaemonSet jobcache-keeper")
	return "ready on " + session.Count(len(keepers), "node", "nodes"), nil
}

func (d *doctor) disks(ctx context.Context) (string, error) {
	pods, err := agents.Pods(ctx, d.Client, "agent")
	if err != nil {
		return "", err
	}
	pods = slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !agents.Ready(&pod) })
	if len(pods) == 0 {
		d.note(Skipped, "no agent is ready to ask", "")
	}
	var unreadable, unavailable []string
	count := 0
	for _, m := range d.scrape.All(ctx, d.Config, pods) {
		if apierrors.IsForbidden(m.Err) {
			return "", m.Err
		} else if m.Err != nil {
			unreadable = append(unreadable, m.Pod.Spec.NodeName)
		}
		for disk, healthy := range m.By("disk_healthy", "disk") {
			count++
			if healthy == 0 {
				unavailable = append(unavailable, fmt.Sprintf("%s on %s", disk, m.Pod.Spec.NodeName))
			}
		}
	}
	slices.Sort(unavailable)
	d.noteAll(Failed, "full, read-only, failing or missing", unavailable,
		"the event "+v1alpha1.ReasonDiskUnavailable+" in `kubectl describe node` says which; "+
			"free space, lower the chart's cache.minFree, or create the directory")
	d.noteAll(Warning, "the metrics cannot be read", unreadable, "let the control plane reach port 8080 of the agents' pods")
	return session.Count(count, "disk takes", "disks take") + " new entries", nil
}
