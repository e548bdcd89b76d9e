package job

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

// The names of the indexes of pods.
const (
	// ByJob takes a job's id, and finds the pods that are labelled with it.
	ByJob = "job"
	// ByRun is like ByJob, but also finds the pods that would be put in the job if they were created now, because an
	// owner has adopted them or the launchers have changed.
	ByRun = "run"
	// ByGivenCache takes a JobCache's "namespace/name", and finds the pods that have a copy of a pin to it.
	ByGivenCache = "givenCache"
)

// Index adds the indexes of pods to the cache.
func (l Launchers) Index(ctx context.Context, indexer client.FieldIndexer) error {
	labelledJob := func(pod client.Object) []string { return []string{pod.GetLabels()[v1alpha1.LabelJobID]} }
	return errors.Join(
		indexer.IndexField(ctx, &corev1.Pod{}, ByJob, labelledJob),
		indexer.IndexField(ctx, &corev1.Pod{}, ByGivenCache, func(pod client.Object) (keys []string) {
			for _, name := range Caches(pod.(*corev1.Pod)) {
				if pod.GetAnnotations()[PinAnnotation(name)] != "" {
					keys = append(keys, Resolve(pod.GetNamespace(), name).String())
				}
			}
			return keys
		}),
		indexer.IndexField(ctx, &corev1.Pod{}, ByRun, func(pod client.Object) []string {
			if directJob, ok := l.directJob(pod.(*corev1.Pod)); ok {
				return append(labelledJob(pod), directJob.ID)
			}
			return labelledJob(pod)
		}),
	)
}

// Caches returns the references in a pod's volumes.
func Caches(pod *corev1.Pod) []string {
	var names []string
	for _, volume := range pod.Spec.Volumes {
		if IsOurs(volume) {
			names = append(names, CacheOf(pod, volume))
		}
	}
	return names
}

// CacheOf returns the reference in a volume that IsOurs.
func CacheOf(pod *corev1.Pod, volume corev1.Volume) string {
	return Normalize(pod.Namespace, volume.CSI.VolumeAttributes[v1alpha1.AttributeJobCache])
}

// LabelledCache returns the reference that a pod's label and its namespace annotation make, or "" if it has no label.
func LabelledCache(pod *corev1.Pod) string {
	name, owner := pod.Labels[v1alpha1.LabelUse], strings.TrimSpace(pod.Annotations[v1alpha1.AnnotationNamespace])
	if name == "" || owner == "" {
		return name
	}
	return Normalize(pod.Namespace, owner+"/"+name)
}

// MainCache returns the JobCache that a pod's label names, or else that of its first volume.
func MainCache(pod *corev1.Pod) string {
	return cmp.Or(append([]string{LabelledCache(pod)}, Caches(pod)...)...)
}

// Mounts reports whether one of the pod's containers mounts a JobCache. kubelet does not set up an unmounted volume.
func Mounts(pod *corev1.Pod, jobCache string) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(volume corev1.Volume) bool {
		mounted := func(container corev1.Container) bool {
			return slices.ContainsFunc(container.VolumeMounts, func(mount corev1.VolumeMount) bool {
				return mount.Name == volume.Name
			})
		}
		return IsOurs(volume) && CacheOf(pod, volume) == jobCache &&
			(slices.ContainsFunc(pod.Spec.Containers, mounted) || slices.ContainsFunc(pod.Spec.InitContainers, mounted))
	})
}

// IsOurs reports whether a volume uses jobcache's CSI driver.
func IsOurs(volume corev1.Volume) bool {
	return volume.CSI != nil && volume.CSI.Driver == v1alpha1.DriverName
}

// Finished reports whether none of a pod's containers will run again.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Unschedulable reports whether a condition says that the scheduler found no node for the pod.
func Unschedulable(condition corev1.PodCondition) bool {
	return condition.Type == corev1.PodScheduled && condition.Reason == corev1.PodReasonUnschedulable
}

// HasDriver reports whether jobcache's agent has registered with a node's kubelet.
func HasDriver(object *storagev1.CSINode) bool {
	return slices.ContainsFunc(object.Spec.Drivers, func(driver storagev1.CSINodeDriver) bool {
		return driver.Name == v1alpha1.DriverName
	})
}
