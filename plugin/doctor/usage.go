package doctor

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/duration"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/plugin/agents"
	"github.com/jobcache/jobcache/plugin/session"
)

const (
	// A cache or a quota is nearly full when less than one part in nearlyFull is left.
	nearlyFull = 10
	// staleReport is well above the two minutes after which an agent reports even if nothing has changed.
	staleReport = 5 * time.Minute
	longWait    = 10 * time.Minute
)

// currentCaches leaves out old reports, since a NodeCache outlives its agent.
func (d *doctor) currentCaches(ctx context.Context) ([]v1alpha1.NodeCache, error) {
	caches, err := d.nodeCaches(ctx)
	return slices.DeleteFunc(caches, func(cache v1alpha1.NodeCache) bool { return d.Clock.Since(cache.Status.ReportTime.Time) > staleReport }), err
}

func (d *doctor) nodeCaches(ctx context.Context) ([]v1alpha1.NodeCache, error) {
	var list v1alpha1.NodeCacheList
	err := d.Client.List(ctx, &list)
	return list.Items, err
}

// reports finds the agents that lag: in what they report, or behind the controller's release.
func (d *doctor) reports(ctx context.Context) (string, error) {
	caches, err := d.nodeCaches(ctx)
	if err != nil {
		return "", err
	}
	pods, err := agents.Pods(ctx, d.Client, "agent")
	if err != nil {
		return "", err
	}
	controllers, err := agents.Pods(ctx, d.Client, "controller")
	if err != nil {
		return "", err
	}
	reported := map[string]time.Time{}
	for _, cache := range caches {
		reported[cache.Name] = cache.Status.ReportTime.Time
	}
	var stale, older []string
	for _, pod := range pods {
		last := pod.CreationTimestamp.Time
		if at := reported[pod.Spec.NodeName]; at.After(last) {
			last = at
		}
		sameImage := func(controller corev1.Pod) bool {
			return controller.Spec.Containers[0].Image == pod.Spec.Containers[0].Image
		}
		switch age := d.Clock.Since(last); {
		case !agents.Ready(&pod):
		case len(controllers) > 0 && !slices.ContainsFunc(controllers, sameImage):
			older = append(older, pod.Spec.NodeName)
		case age > staleReport:
			stale = append(stale, fmt.Sprintf("%s (%s)", pod.Spec.NodeName, duration.HumanDuration(age)))
		}
	}
	d.noteAll(Warning, "agents that run another image than the controller", older,
		"let `kubectl rollout status daemonset/jobcache-agent` finish; a node that is down can hold it up")
	d.noteAll(Warning, "agents that have not reported for a while", stale,
		"placement uses old figures for them; read their logs, and check their nodes' clocks and their way to the API server")
	return "every ready agent is up to date", nil
}

// room finds the caches that pods have filled. One that is full of unused entries is as it should be.
func (d *doctor) room(ctx context.Context) (string, error) {
	caches, err := d.currentCaches(ctx)
	var full, nearly []string
	for _, cache := range caches {
		status, waiting := cache.Status, 0
		var largest v1alpha1.NamespaceUsage
		for _, usage := range status.Namespaces {
			if waiting += int(usage.VolumesWithoutRoom); usage.PodBytes > largest.PodBytes {
				largest = usage
			}
		}
		figures := fmt.Sprintf("room for %s of %s", session.Bytes(status.RoomBytes), session.Bytes(status.CapacityBytes))
		if largest.Name != "" {
			figures += fmt.Sprintf("; the pods of %s hold %s", largest.Name, session.Bytes(largest.PodBytes))
		}
		if waiting > 0 {
			full = append(full, fmt.Sprintf("%s (%s; %s)", cache.Name, session.Count(waiting, "volume waits", "volumes wait"), figures))
		} else if status.RoomBytes < status.CapacityBytes/nearlyFull {
			nearly = append(nearly, fmt.Sprintf("%s (%s)", cache.Name, figures))
		}
	}
	const fix = "`kubectl jobcache top namespaces --node NODE` shows who holds it; give that namespace the annotation " +
		v1alpha1.AnnotationQuota + ", free space on the filesystem, or add to the chart's cache.disks"
	d.noteAll(Failed, "full caches", full, fix)
	d.noteAll(Warning, "nearly full caches", nearly, fix)
	return session.Count(len(caches), "cache has", "caches have") + " room for new pods", err
}

func (d *doctor) quotas(ctx context.Context) (string, error) {
	caches, err := d.currentCaches(ctx)
	if err != nil {
		return "", err
	}
	var reached, unreadable []string
	for _, cache := range caches {
		for _, usage := range cache.Status.Namespaces {
			// Pages are left out, since they fill any quota and give way at once.
			held, quota := usage.PodBytes+usage.PrefetchBytes, usage.QuotaBytes
			if quota != nil && (usage.VolumesOverQuota > 0 || *quota-held < *quota/nearlyFull) {
				reached = append(reached, fmt.Sprintf("%s on %s (%s of %s; %s)", usage.Name, cache.Name, session.Bytes(held),
					session.Bytes(*quota), session.Count(int(usage.VolumesOverQuota), "volume waits", "volumes wait")))
			}
		}
	}
	var namespaces corev1.NamespaceList
	err = d.Client.List(ctx, &namespaces)
	for _, namespace := range namespaces.Items {
		if quota, set := namespace.Annotations[v1alpha1.AnnotationQuota]; set && amount.Quota(quota).Check() != nil {
			unreadable = append(unreadable, namespace.Name)
		}
	}
	d.noteAll(Warning, "namespaces at their quota", reached,
		"their further pods wait; raise the namespace's annotation "+v1alpha1.AnnotationQuota+", or have it spread its pods or prefetch less")
	d.noteAll(Warning, "namespaces whose quota is no amount, and is ignored", unreadable,
		"set the annotation "+v1alpha1.AnnotationQuota+" to a size such as 200Gi, or a share such as 25%")
	return "no namespace is at its quota", err
}

// pods finds those that have waited long for jobcache.
func (d *doctor) pods(ctx context.Context) (string, error) {
	var list corev1.PodList
	pending := client.MatchingFields{"status.phase": string(corev1.PodPending)}
	err := d.Client.List(ctx, &list, pending)
	if apierrors.IsForbidden(err) {
		err = d.Client.List(ctx, &list, pending, client.InNamespace(d.Namespace))
	}
	slices.SortStableFunc(list.Items, func(a, b corev1.Pod) int { return waitingSince(&a).Compare(waitingSince(&b)) })
	var waiting []string
	for _, pod := range list.Items {
		if age := d.Clock.Since(waitingSince(&pod)); age > longWait && pod.DeletionTimestamp == nil && waitsForUs(&pod) {
			waiting = append(waiting, fmt.Sprintf("%s/%s (%s, for %s)", pod.Namespace, pod.Name, duration.HumanDuration(age), job.MainCache(&pod)))
		}
	}
	d.noteAll(Warning, "pods that have waited long for their items", waiting, "`kubectl jobcache status NAME -n NAMESPACE` says why")
	return "none has waited more than " + duration.HumanDuration(longWait) + " for its items", err
}

// waitingSince leaves out the time that a pod has waited for a node.
func waitingSince(pod *corev1.Pod) time.Time {
	if pod.Status.StartTime != nil {
		return pod.Status.StartTime.Time
	}
	return pod.CreationTimestamp.Time
}

// waitsForUs is false once a pod has its sandbox, which kubelet makes after it has mounted the volumes.
func waitsForUs(pod *corev1.Pod) bool {
	if pod.Spec.NodeName == "" {
		gates := pod.Spec.SchedulingGates
		return slices.Contains(gates, corev1.PodSchedulingGate{Name: v1alpha1.GateJobCache}) ||
			slices.Equal(gates, []corev1.PodSchedulingGate{{Name: v1alpha1.GatePlacement}})
	}
	return len(job.Caches(pod)) > 0 && !slices.ContainsFunc(pod.Status.Conditions, func(condition corev1.PodCondition) bool {
		return condition.Type == corev1.PodReadyToStartContainers && condition.Status == corev1.ConditionTrue
	})
}
