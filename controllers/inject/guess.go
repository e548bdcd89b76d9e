package inject

import (
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/controllers/share"
	"github.com/jobcache/jobcache/internal/job"
)

// Helm and Velero create pods before JobCaches, and do not try a refused pod again. So such a pod is admitted with a
// guess at its layout, and does not start until that has been checked against the JobCache.

var jobCacheGate = corev1.PodSchedulingGate{Name: v1alpha1.GateJobCache}

// retryingOwners create a refused pod again until it is admitted.
var retryingOwners = []schema.GroupKind{
	{Group: "batch", Kind: "Job"}, {Kind: "ReplicationController"},
	{Group: "apps", Kind: "ReplicaSet"}, {Group: "apps", Kind: "StatefulSet"}, {Group: "apps", Kind: "DaemonSet"},
}

// retriedIfRefused reports whether a pod is better refused than given a guess, which if wrong would fail it and count
// against its Job's backoffLimit. A pod that has our volume already is being restored, whatever owner it names.
func retriedIfRefused(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOfNoCopy(pod)
	return owner != nil && ourVolume(pod, 0) < 0 &&
		slices.Contains(retryingOwners, schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).GroupKind())
}

// missing returns the error for a reference whose layout was guessed.
func missing(namespace, reference string) error {
	if job.IsShared(reference) {
		return share.Refusal(namespace, reference)
	}
	return revision.Missing(job.Resolve(namespace, reference))
}

// awaited returns the JobCaches whose layouts were guessed for the pod.
func awaited(pod *corev1.Pod) []string { return userList(pod.Annotations[v1alpha1.AnnotationAwaited]) }

// guessLayouts fills in the layouts of missing JobCaches. A restored pod keeps the one that it had.
func guessLayouts(pod *corev1.Pod, layouts []layout) {
	earlier := injected(pod)
	for i := range layouts {
		l := &layouts[i]
		if !l.guessed {
			continue
		}
		if at := slices.IndexFunc(earlier, func(e layout) bool { return e.jobCache == l.jobCache }); at >= 0 {
			had := earlier[at]
			l.mountPath, l.files, l.archives, l.classpath = had.mountPath, had.files, had.archives, had.classpath
			l.mounts, l.hubCache = had.mounts, had.hubCache
			l.linked = len(linkList.read(pod, had.mountPath)) > 0
		}
	}
	for i := range layouts {
		l := &layouts[i]
		if l.mountPath != "" {
			continue
		}
		// A wrong path hides nothing of the image, since the pod then never starts.
		switch {
		case isFree(pod, layouts, v1alpha1.DefaultMountPath):
			l.mountPath = v1alpha1.DefaultMountPath
		case isFree(pod, layouts, "/"+path.Base(l.jobCache)):
			l.mountPath = "/" + path.Base(l.jobCache)
		default:
			l.mountPath = fmt.Sprint("/.jobcache-", i)
		}
	}
}

func isFree(pod *corev1.Pod, layouts []layout, mountPath string) bool {
	overlaps := func(other string) bool { return other != "" && (within(mountPath, other) || within(other, mountPath)) }
	return !slices.ContainsFunc(layouts, func(l layout) bool { return overlaps(l.mountPath) }) &&
		!slices.ContainsFunc(containers(pod), func(container *corev1.Container) bool {
			return slices.ContainsFunc(container.VolumeMounts, func(mount corev1.VolumeMount) bool { return overlaps(mount.MountPath) })
		})
}

// removeWrongGuesses takes off the mounts that an earlier pass guessed, and that the JobCache turns out not to have.
func removeWrongGuesses(pod *corev1.Pod, layouts []layout) {
	for _, name := range awaited(pod) {
		i := slices.IndexFunc(layouts, func(l layout) bool { return l.jobCache == name })
		if i < 0 {
			continue
		}
		guess := mountPathOf(pod, volumeName(i))
		for _, container := range containers(pod) {
			container.VolumeMounts = slices.DeleteFunc(container.VolumeMounts, func(mount corev1.VolumeMount) bool {
				return mount.Name == volumeName(i) && mount.MountPath == guess && guess != layouts[i].mountPath
			})
		}
	}
}

// holdForJobCaches records which layouts are guesses, and gates the pod if any is. A pod that names its node can have
// no gate, and waits for its volume instead.
func holdForJobCaches(pod *corev1.Pod, layouts []layout) {
	var names []string
	for _, l := range layouts {
		if l.guessed {
			names = append(names, l.jobCache)
			// A restored pod's pin is of a revision that this cluster may never have.
			delete(pod.Annotations, job.PinAnnotation(l.jobCache))
			if l.jobCache == job.MainCache(pod) {
				delete(pod.Labels, v1alpha1.LabelRevision)
			}
		}
	}
	delete(pod.Annotations, v1alpha1.AnnotationAwaited)
	if len(names) > 0 {
		pod.Annotations[v1alpha1.AnnotationAwaited] = strings.Join(names, ",")
	}
	switch wanted := len(names) > 0 && pod.Spec.NodeName == ""; {
	case !wanted:
		removeGate(pod)
	case !hasGate(pod):
		pod.Spec.SchedulingGates = append(pod.Spec.SchedulingGates, jobCacheGate)
	}
}

func hasGate(pod *corev1.Pod) bool { return slices.Contains(pod.Spec.SchedulingGates, jobCacheGate) }

func removeGate(pod *corev1.Pod) {
	pod.Spec.SchedulingGates = slices.DeleteFunc(pod.Spec.SchedulingGates, func(gate corev1.PodSchedulingGate) bool { return gate == jobCacheGate })
}
