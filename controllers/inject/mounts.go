package inject

import (
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
)

const firstVolume = "jobcache-items"

// volumeName is that of the pod's i-th JobCache.
func volumeName(i int) string {
	if i == 0 {
		return firstVolume
	}
	return fmt.Sprintf("%s-%d", firstVolume, i+1)
}

// mount gives the pod a volume for each layout, and the chosen containers its mounts.
func mount(pod *corev1.Pod, chosen []*corev1.Container, layouts []layout) error {
	forgetMounts(pod, len(layouts))
	for i, l := range layouts {
		for _, other := range layouts[:i] {
			if within(l.mountPath, other.mountPath) || within(other.mountPath, l.mountPath) {
				return fmt.Errorf("%s: JobCache %q goes in %s, and %q in %s; give one of them another mountPath",
					namedBy(i), l.jobCache, l.mountPath, other.jobCache, other.mountPath)
			}
			if l.hubCache && other.hubCache {
				return fmt.Errorf("%s: JobCaches %q and %q both have hubCache, and the libraries take one cache; list all hf:// items in one of them",
					namedBy(i), other.jobCache, l.jobCache)
			}
		}
		if err := addVolume(pod, volumeName(i), l.jobCache); err != nil {
			return err
		}
		for _, container := range chosen {
			if err := addMount(container, volumeName(i), l.mountPath); err != nil {
				return err
			}
		}
	}
	for i, l := range layouts {
		if err := l.addItemMounts(pod, chosen, volumeName(i)); err != nil {
			return err
		}
	}
	for i, l := range layouts {
		if err := l.addLinks(pod, chosen, volumeName(i)); err != nil {
			return err
		}
	}
	return nil
}

// makeReadOnly is for volumes that a pod names itself. Without the flag kubelet asks for a writable mount, and
// runc 1.2 and later then make the shared files writable.
func makeReadOnly(pod *corev1.Pod) {
	for _, volume := range pod.Spec.Volumes {
		if job.IsOurs(volume) {
			volume.CSI.ReadOnly = new(true)
		}
	}
}

// forgetMounts takes off what an earlier pass, perhaps on a pod that this one is a copy of, added and this one may not.
func forgetMounts(pod *corev1.Pod, volumes int) {
	_, linked := pod.Annotations[v1alpha1.AnnotationLinks]
	itemMounts := strings.Split(pod.Annotations[mountList.annotation], mountList.separator)
	for i := range maxJobCaches {
		at := ourVolume(pod, i)
		if at < 0 {
			return
		}
		if i >= volumes {
			pod.Spec.Volumes = slices.Delete(pod.Spec.Volumes, at, at+1)
		}
		for _, container := range containers(pod) {
			container.VolumeMounts = slices.DeleteFunc(container.VolumeMounts, func(mount corev1.VolumeMount) bool {
				isLink := linked && mount.SubPath != "" && mount.MountPath == path.Join("/", container.WorkingDir, mount.SubPath)
				isItem := slices.ContainsFunc(itemMounts, func(listed string) bool {
					return strings.HasSuffix(listed, "/"+mount.SubPath+":"+mount.MountPath)
				})
				return mount.Name == volumeName(i) && (i >= volumes || isLink || isItem)
			})
		}
	}
}

// ourVolume finds the volume of the pod's i-th JobCache, or returns -1.
func ourVolume(pod *corev1.Pod, i int) int {
	return slices.IndexFunc(pod.Spec.Volumes, func(volume corev1.Volume) bool { return volume.Name == volumeName(i) && job.IsOurs(volume) })
}

func addVolume(pod *corev1.Pod, name, jobCache string) error {
	volume := corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{
		Driver: v1alpha1.DriverName, ReadOnly: new(true), VolumeAttributes: map[string]string{v1alpha1.AttributeJobCache: jobCache},
	}}}
	switch i := slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == name }); {
	case i < 0:
		pod.Spec.Volumes = append(pod.Spec.Volumes, volume)
	case job.IsOurs(pod.Spec.Volumes[i]):
		pod.Spec.Volumes[i] = volume
	default:
		return fmt.Errorf("the pod has a volume named %q, and jobcache needs that name; rename the volume", name)
	}
	return nil
}

func addMount(container *corev1.Container, volume, mountPath string) error {
	for _, mount := range container.VolumeMounts {
		at := path.Clean(mount.MountPath)
		if at == mountPath && mount.Name == volume {
			return nil
		}
		// Nor can anything be mounted directly in it, since a read-only volume has no room for the mount point.
		if at == mountPath || path.Dir(at) == mountPath {
			return fmt.Errorf("container %q mounts the volume %q at %s, and the JobCache's items go in %s; move the mount, or set the JobCache's mountPath",
				container.Name, mount.Name, at, mountPath)
		}
	}
	container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: volume, MountPath: mountPath, ReadOnly: true})
	return nil
}

// addItemMounts mounts the items that have a mountPath.
func (l *layout) addItemMounts(pod *corev1.Pod, chosen []*corev1.Container, volume string) error {
	for _, listed := range l.mounts {
		colon := strings.LastIndex(listed, ":")
		name, at := listed[:max(colon, 0)], listed[colon+1:]
		for _, container := range chosen {
			taken := innermostMount(container, at)
			if taken != nil && !isReadOnly(pod, taken) { // The mount point can be made there.
				taken = nil
			}
			if i := slices.IndexFunc(container.VolumeMounts, func(mount corev1.VolumeMount) bool { return within(mount.MountPath, at) }); i >= 0 {
				taken = &container.VolumeMounts[i]
			}
			if taken != nil {
				return fmt.Errorf("JobCache %q puts its item %q in %s, but container %q mounts the volume %q at %s; move that mount, or change the item's mountPath",
					l.jobCache, name, at, container.Name, taken.Name, taken.MountPath)
			}
			container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: volume, MountPath: at, SubPath: name, ReadOnly: true})
		}
	}
	return nil
}

// addLinks mounts each item by itself, which leaves the working directory as it was: writable, and with the image's files.
func (l *layout) addLinks(pod *corev1.Pod, chosen []*corev1.Container, volume string) error {
	if !l.linked {
		return nil
	}
	if !slices.ContainsFunc(chosen, func(container *corev1.Container) bool { return container.WorkingDir != "" }) {
		return fmt.Errorf("JobCache %q has workingDirLinks, but no container that gets its items has a workingDir; set workingDir on container %q, as the image's own is not known here",
			l.jobCache, chosen[len(chosen)-1].Name)
	}
	for _, container := range chosen {
		dir := path.Join("/", container.WorkingDir)
		if container.WorkingDir == "" || dir == l.mountPath {
			continue
		}
		if holder := innermostMount(container, dir); holder != nil && isReadOnly(pod, holder) {
			return fmt.Errorf("JobCache %q has workingDirLinks, but the workingDir of container %q is in the read-only mount %s; choose another workingDir",
				l.jobCache, container.Name, holder.MountPath)
		}
		for _, name := range l.links() {
			at := path.Join(dir, name)
			if i := slices.IndexFunc(container.VolumeMounts, func(mount corev1.VolumeMount) bool { return within(mount.MountPath, at) }); i >= 0 {
				return fmt.Errorf("JobCache %q has workingDirLinks, but its item %q would go in %s, where container %q mounts the volume %q; rename the item, or move the mount",
					l.jobCache, name, at, container.Name, container.VolumeMounts[i].Name)
			}
			container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: volume, MountPath: at, SubPath: name, ReadOnly: true})
		}
	}
	return nil
}

// innermostMount returns the mount that dir lies in, or nil if that is the image.
func innermostMount(container *corev1.Container, dir string) (found *corev1.VolumeMount) {
	for _, mount := range container.VolumeMounts {
		if within(dir, mount.MountPath) && (found == nil || within(mount.MountPath, found.MountPath)) {
			found = &mount
		}
	}
	return found
}

// isReadOnly also knows the kinds of volume that kubelet never mounts writable.
func isReadOnly(pod *corev1.Pod, mount *corev1.VolumeMount) bool {
	return mount.ReadOnly || slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
		return v.Name == mount.Name && (v.ConfigMap != nil || v.Secret != nil || v.Projected != nil || v.DownwardAPI != nil || v.Image != nil)
	})
}

// within reports whether name is dir, or below it.
func within(name, dir string) bool {
	return strings.HasPrefix(path.Clean(name)+"/", path.Clean(dir)+"/")
}
