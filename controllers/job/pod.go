package job

import (
	"context"
	"slices"

	storagev1 "k8s.io/api/storage/v1"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

// ByJob is the index of pods by their job's id.
const ByJob = "job"

// Index adds ByJob to the cache.
func Index(ctx context.Context, indexer client.FieldIndexer) error {
	return indexer.IndexField(ctx, &corev1.Pod{}, ByJob, func(pod client.Object) []string {
		return []string{pod.GetLabels()[v1alpha1.LabelJobID]}
	})
}

// Caches returns the JobCaches that a pod's volumes name.
func Caches(pod *corev1.Pod) []string {
	var names []string
	for _, volume := range pod.Spec.Volumes {
		if IsOurs(volume) {
			names = append(names, volume.CSI.VolumeAttributes[v1alpha1.AttributeJobCache])
		}
	}
	return names
}

// IsOurs reports whether the agent serves volume.
func IsOurs(volume corev1.Volume) bool {
	return volume.CSI != nil && volume.CSI.Driver == v1alpha1.DriverName
}

// Finished reports whether none of a pod's containers will run again.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Unschedulable reports whether a condition says that no node has room. Such a pod may wait for days, and makes no node busy.
func Unschedulable(condition corev1.PodCondition) bool {
	return condition.Type == corev1.PodScheduled && condition.Reason == corev1.PodReasonUnschedulable
}

// HasDriver reports whether a node's kubelet knows our agent.
func HasDriver(object *storagev1.CSINode) bool {
	return slices.ContainsFunc(object.Spec.Drivers, func(driver storagev1.CSINodeDriver) bool { return driver.Name == v1alpha1.DriverName })
}
