package job

import (
	"cmp"
	"context"
	"errors"
	"slices"

	storagev1 "k8s.io/api/storage/v1"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

// Indexes of pods.
const (
	// ByJob takes a job's id, and finds the pods that are stamped with it.
	ByJob = "job"
	// ByRun also finds those that would join it now, as after an owner has adopted them or the launchers have changed.
	ByRun = "run"
	// ByGivenCache takes a JobCache's "namespace/name", and finds the pods that were given its items.
	ByGivenCache = "givenCache"
)

// Index adds the indexes of pods to the cache.
func (l Launchers) Index(ctx context.Context, indexer client.FieldIndexer) error {
	stamped := func(pod client.Object) []string { return []string{pod.GetLabels()[v1alpha1.LabelJobID]} }
	return errors.Join(
		indexer.IndexField(ctx, &corev1.Pod{}, ByJob, stamped),
		indexer.IndexField(ctx, &corev1.Pod{}, ByGivenCache, func(pod client.Object) (keys []string) {
			for _, name := range Caches(pod.(*corev1.Pod)) {
				if pod.GetAnnotations()[v1alpha1.AnnotationPinPrefix+name] != "" {
					keys = append(keys, pod.GetNamespace()+"/"+name)
				}
			}
			return keys
		}),
		indexer.IndexField(ctx, &corev1.Pod{}, ByRun, func(pod client.Object) []string {
			if direct, ok := l.direct(pod.(*corev1.Pod)); ok {
				return append(stamped(pod), direct.ID)
			}
			return stamped(pod)
		}),
	)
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

// MainCache returns the JobCache that a pod's label names, or else that of its first volume.
func MainCache(pod *corev1.Pod) string {
	return cmp.Or(append([]string{pod.Labels[v1alpha1.LabelUse]}, Caches(pod)...)...)
}

// Mounts reports whether a container of the pod mounts a JobCache. kubelet asks for no other volume.
func Mounts(pod *corev1.Pod, jobCache string) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(volume corev1.Volume) bool {
		mounted := func(container corev1.Container) bool {
			return slices.ContainsFunc(container.VolumeMounts, func(mount corev1.VolumeMount) bool { return mount.Name == volume.Name })
		}
		return IsOurs(volume) && volume.CSI.VolumeAttributes[v1alpha1.AttributeJobCache] == jobCache &&
			(slices.ContainsFunc(pod.Spec.Containers, mounted) || slices.ContainsFunc(pod.Spec.InitContainers, mounted))
	})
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
