package inject

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

// LayoutChanged is the reason of a pod that would need other mounts or variables than it was created with.
const LayoutChanged fault.Reason = "LayoutChanged"

// kubeletRereads is how long kubelet may go on waiting for a pod's volumes with its old copy
// of the pod (2m3s), and then some for the new copy to reach it.
const kubeletRereads = 2*time.Minute + 6*time.Second

// Align makes a pod's environment agree with the record that it is about to get. They differ if the spec
// was edited between the pod's admission and its job's pin. It returns how long the mount must then
// wait, since kubelet starts containers from the copy of the pod with which it began to wait for volumes.
// A pod that cannot be made to agree is ended, so that its owner replaces it.
func Align(ctx context.Context, c client.Writer, pod *corev1.Pod, record *revision.Record, runtimes Runtimes) (time.Duration, error) {
	layouts, reference := injected(pod), job.Reference(pod.Namespace, record.Owner())
	wanted := layoutOf(record)
	wanted.jobCache = reference
	if misfit := runtimes.checkItemMounts(pod, wanted); misfit != nil {
		return 0, cmp.Or(end(ctx, c, pod), misfit)
	}
	i := slices.IndexFunc(layouts, func(l layout) bool { return l.jobCache == reference })
	if i < 0 {
		return 0, nil
	}
	if !slices.Contains(awaited(pod), reference) {
		wanted.mountPath = layouts[i].mountPath // It was the spec's when the pod was created.
	}
	if misfit := wanted.checkFit(pod, layouts[i].mountPath); misfit != nil {
		return 0, cmp.Or(end(ctx, c, pod), misfit)
	}
	layouts[i] = wanted
	aligned := pod.DeepCopy()
	rewriteLists(aligned, layouts)
	if !maps.Equal(aligned.Annotations, pod.Annotations) {
		if pod.Spec.NodeName != "" {
			aligned.Annotations[v1alpha1.AnnotationEnvironmentChanged] = time.Now().UTC().Format(time.RFC3339)
		}
		if err := c.Patch(ctx, aligned, client.MergeFromWithOptions(pod, client.MergeFromWithOptimisticLock{})); err != nil {
			return 0, err
		}
		aligned.DeepCopyInto(pod)
	}
	changed, _ := time.Parse(time.RFC3339, pod.Annotations[v1alpha1.AnnotationEnvironmentChanged]) // none is long ago
	return max(0, time.Until(changed.Add(kubeletRereads))), nil
}

// rewriteLists corrects the annotations that the pod's variables refer to.
func rewriteLists(pod *corev1.Pod, layouts []layout) {
	for _, list := range []pathList{fileList, archiveList, classpath} {
		if metav1.HasAnnotation(pod.ObjectMeta, list.annotation) {
			list.write(pod, layouts)
		}
	}
}

// checkFit fails with LayoutChanged if the layout needs what can no longer be given to a pod that has it at mountedAt.
func (l *layout) checkFit(pod *corev1.Pod, mountedAt string) error {
	has := linkList.read(pod, l.mountPath)
	lacks := func(list []string) func(string) bool {
		return func(name string) bool { return !slices.Contains(list, name) }
	}
	var need string
	switch {
	case l.mountPath != mountedAt:
		need = fmt.Sprintf("its items go in %s, and not in %s", l.mountPath, mountedAt)
	case slices.ContainsFunc(has, lacks(l.names())), slices.ContainsFunc(l.links(), lacks(has)):
		need = "it puts other names in the working directory"
	case !slices.Equal(slices.Sorted(slices.Values(l.mounts)), slices.Sorted(slices.Values(mountList.read(pod, l.mountPath)))):
		need = "its items have other mountPaths"
	case !slices.Equal(l.hubCaches(), hubList.read(pod, l.mountPath)):
		need = "it differs in hubCache"
	case l.needsClasspath && !metav1.HasAnnotation(pod.ObjectMeta, classpath.annotation):
		need = "it has a classpath item"
	default:
		return nil
	}
	return fault.New(LayoutChanged, "it was created or edited after this pod, and %s. A pod cannot take other mounts or "+
		"variables, so this one is being ended; create it again unless its owner does", need)
}

// end has kubelet fail the pod, which takes no right to delete pods.
func end(ctx context.Context, c client.Writer, pod *corev1.Pod) error {
	if deadline := pod.Spec.ActiveDeadlineSeconds; deadline != nil && *deadline <= 1 {
		return nil
	}
	ended := pod.DeepCopy()
	ended.Spec.ActiveDeadlineSeconds = new(int64(1))
	return c.Patch(ctx, ended, client.MergeFromWithOptions(pod, client.MergeFromWithOptimisticLock{}))
}

// injected reads back the layouts that the webhook gave the pod, without their links.
func injected(pod *corev1.Pod) (layouts []layout) {
	if !metav1.HasAnnotation(pod.ObjectMeta, fileList.annotation) {
		return nil
	}
	for i := 0; ourVolume(pod, i) >= 0; i++ {
		if at := mountPathOf(pod, volumeName(i)); at != "" {
			layouts = append(layouts, layout{
				jobCache: job.CacheOf(pod, pod.Spec.Volumes[ourVolume(pod, i)]), mountPath: at,
				files: fileList.read(pod, at), archives: archiveList.read(pod, at), classpath: classpath.read(pod, at),
				mounts: mountList.read(pod, at), hubCache: len(hubList.read(pod, at)) > 0,
			})
		}
	}
	return layouts
}

func mountPathOf(pod *corev1.Pod, volume string) string {
	chosen, _ := chosenContainers(pod) // the annotation can be spoiled after admission
	for _, container := range slices.Concat(chosen, containers(pod)) {
		// Ours is the last of the whole volume: a user may mount it elsewhere too.
		for _, mount := range slices.Backward(container.VolumeMounts) {
			if mount.Name == volume && mount.SubPath == "" {
				return mount.MountPath
			}
		}
	}
	return ""
}
