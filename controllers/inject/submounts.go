package inject

import (
	"context"
	"fmt"
	"path"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

// Many items are mounts inside the volume. A bind mount that is not recursive, as Kata makes, leaves those out, and the
// pod would see empty directories. So wherever a bind is not known to be recursive, each item also gets a subPath mount
// at its usual place. That works with any runtime.

// builtInRecursive are the usual names of the RuntimeClasses for runc, crun, NVIDIA's wrappers of them, and gVisor.
var builtInRecursive = []string{"runc", "crun", "nvidia", "nvidia-cdi", "nvidia-legacy", "nvidia-experimental", "gvisor"}

// UntrustedWorkload is containerd's older way to choose a runtime such as Kata.
const UntrustedWorkload = "io.kubernetes.cri.untrusted-workload"

// Runtimes says which runtimes bind a volume recursively.
type Runtimes struct {
	// NonRecursiveDefault is about the runtime of pods that name no RuntimeClass.
	NonRecursiveDefault bool
	// RecursiveClasses adds to the built-in ones.
	RecursiveClasses []string
}

func (r Runtimes) recursive(pod *corev1.Pod) bool {
	class := ptr.Deref(pod.Spec.RuntimeClassName, "")
	if class == "" {
		return !r.NonRecursiveDefault && pod.Annotations[UntrustedWorkload] != "true"
	}
	return slices.Contains(builtInRecursive, class) || slices.Contains(r.RecursiveClasses, class)
}

// nonRecursiveMount is a container's mount of a whole volume that may lack the mounts inside it.
type nonRecursiveMount struct {
	corev1.VolumeMount
	container *corev1.Container
	jobCache  string
}

func (r Runtimes) nonRecursiveMounts(pod *corev1.Pod) (found []nonRecursiveMount) {
	recursive := r.recursive(pod)
	for _, volume := range pod.Spec.Volumes {
		if !job.IsOurs(volume) {
			continue
		}
		for _, container := range containers(pod) {
			for _, mount := range container.VolumeMounts {
				whole := mount.Name == volume.Name && mount.SubPathExpr == "" && path.Clean(mount.SubPath) == "."
				// kubelet's own bind of a subPath, such as ".", is never recursive.
				if whole && (!recursive || mount.SubPath != "") {
					found = append(found, nonRecursiveMount{mount, container, job.CacheOf(pod, volume)})
				}
			}
		}
	}
	return found
}

// isItem reports whether other shows one of the volume's items at its usual place in m.
func (m nonRecursiveMount) isItem(other corev1.VolumeMount) bool {
	return other.Name == m.Name && other.SubPath == path.Base(other.MountPath) &&
		path.Dir(other.MountPath) == path.Clean(m.MountPath)
}

// covers reports whether the container mounts anything at an item's place.
func (m nonRecursiveMount) covers(name string) bool {
	return slices.ContainsFunc(m.container.VolumeMounts, func(other corev1.VolumeMount) bool {
		return path.Clean(other.MountPath) == path.Join(m.MountPath, name)
	})
}

// forgetItems takes off the mounts that an earlier pass added.
func (m nonRecursiveMount) forgetItems() {
	m.container.VolumeMounts = slices.DeleteFunc(m.container.VolumeMounts, m.isItem)
}

// mountItems gives each item a mount of its own wherever it needs one. known has the layouts that were already read.
// retried is what retriedIfRefused said of the pod as it came.
func (w *Webhook) mountItems(ctx context.Context, pod *corev1.Pod, known []layout, retried bool) error {
	for _, mount := range w.Runtimes.nonRecursiveMounts(pod) {
		i := slices.IndexFunc(known, func(l layout) bool { return l.jobCache == mount.jobCache })
		if i < 0 {
			if !job.IsReference(mount.jobCache) {
				continue // The agent reports it.
			}
			l, err := w.layoutOfOwnVolume(ctx, pod, mount.jobCache)
			if err != nil {
				return fmt.Errorf("volume %q: %w", mount.Name, err)
			}
			i, known = len(known), append(known, l)
		}
		if known[i].guessed && len(known[i].names()) == 0 {
			switch {
			case slices.ContainsFunc(mount.container.VolumeMounts, mount.isItem): // A restored pod keeps what it had.
			case retried:
				return fmt.Errorf("volume %q: %w", mount.Name, missing(pod.Namespace, mount.jobCache))
			default:
				warn(ctx, fmt.Sprintf("container %q needs a mount for each item, so this pod will fail: "+
					"create it again after JobCache %q", mount.container.Name, mount.jobCache))
			}
			continue
		}
		mount.forgetItems()
		for _, name := range known[i].names() {
			if !mount.covers(name) {
				mount.container.VolumeMounts = append(mount.container.VolumeMounts,
					corev1.VolumeMount{Name: mount.Name, MountPath: path.Join(mount.MountPath, name), SubPath: name, ReadOnly: true})
			}
		}
	}
	return nil
}

// layoutOfOwnVolume is for a volume that the pod declares itself. Only the names matter, so it waits for no check.
func (w *Webhook) layoutOfOwnVolume(ctx context.Context, pod *corev1.Pod, jobCache string) (layout, error) {
	podsJob, err := w.Pinner.Launchers.Identify(ctx, w.Client, pod, job.Caches(pod))
	if err != nil {
		return layout{}, err
	}
	return w.layout(ctx, podsJob, jobCache, time.Now())
}

// checkItemMounts fails with LayoutChanged if a container would see one of the layout's items as empty, or has a mount
// for an item that the layout lacks.
func (r Runtimes) checkItemMounts(pod *corev1.Pod, l layout) error {
	for _, mount := range r.nonRecursiveMounts(pod) {
		if mount.jobCache != l.jobCache {
			continue
		}
		names := l.names()
		lacksOne := slices.ContainsFunc(names, func(name string) bool { return !mount.covers(name) })
		hasAnother := slices.ContainsFunc(mount.container.VolumeMounts, func(other corev1.VolumeMount) bool {
			return mount.isItem(other) && !slices.Contains(names, other.SubPath)
		})
		if lacksOne || hasAnother {
			return fault.New(LayoutChanged, "container %q needs a mount for each item, or its runtime could show the items "+
				"as empty, and the JobCache's items were not known when this pod was created. A pod cannot take other mounts, "+
				"so this one is being ended; create it again unless its owner does", mount.container.Name)
		}
	}
	return nil
}
