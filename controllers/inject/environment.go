package inject

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
)

// kubeletRereads is how long kubelet may go on waiting for a pod's volumes with its old copy
// of the pod (2m3s), and then some for the new copy to reach it.
const kubeletRereads = 2*time.Minute + 6*time.Second

// layout is all that a pod's environment says of its volume.
type layout struct {
	mountPath       string
	files, archives []string
	// partial is set if an invalid spec has left some items out.
	partial bool
}

func (l *layout) add(name string, archive bool) {
	if archive {
		l.archives = append(l.archives, path.Join(l.mountPath, name))
	} else {
		l.files = append(l.files, path.Join(l.mountPath, name))
	}
}

func layoutOf(record *revision.Record, mountPath string) layout {
	l := layout{mountPath: mountPath}
	for _, item := range record.Items {
		l.add(item.Name, item.Kind == content.Archive)
	}
	return l
}

// annotate writes the lists on the pod, and reports whether that changed anything. The variables
// refer to these annotations because a pod's env can never change, and a waiting pod's items can.
func (l *layout) annotate(pod *corev1.Pod) (changed bool) {
	for key, paths := range map[string][]string{v1alpha1.AnnotationFiles: l.files, v1alpha1.AnnotationArchives: l.archives} {
		value := strings.Join(paths, ",")
		changed = changed || pod.Annotations[key] != value
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value)
	}
	return changed
}

// setVariables puts ours first, so that the container's own can refer to them, and in place of any of the same name.
func (l *layout) setVariables(container *corev1.Container) {
	ours := []corev1.EnvVar{
		{Name: "JOBCACHE_DIR", Value: strings.ReplaceAll(l.mountPath, "$", "$$")},
		fromAnnotation("JOBCACHE_FILES", v1alpha1.AnnotationFiles),
		fromAnnotation("JOBCACHE_ARCHIVES", v1alpha1.AnnotationArchives),
	}
	theirs := slices.DeleteFunc(container.Env, func(variable corev1.EnvVar) bool {
		return slices.ContainsFunc(ours, func(our corev1.EnvVar) bool { return our.Name == variable.Name })
	})
	container.Env = slices.Concat(ours, theirs)
}

func fromAnnotation(name, annotation string) corev1.EnvVar {
	return corev1.EnvVar{Name: name, ValueFrom: &corev1.EnvVarSource{
		FieldRef: &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: fmt.Sprintf("metadata.annotations['%s']", annotation)},
	}}
}

// Align makes a pod's environment agree with the record that it is about to get. They differ if the spec
// was edited between the pod's admission and its job's pin. It returns how long the mount must then
// wait, since kubelet starts containers from the copy of the pod with which it began to wait for volumes.
func Align(ctx context.Context, c client.Writer, pod *corev1.Pod, record *revision.Record) (time.Duration, error) {
	mountPath, injected := injectedAt(pod, record.JobCache)
	if !injected {
		return 0, nil
	}
	aligned := pod.DeepCopy()
	if l := layoutOf(record, mountPath); l.annotate(aligned) {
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

// injectedAt returns where the webhook mounted a JobCache in the pod, if it did.
func injectedAt(pod *corev1.Pod, jobCache string) (string, bool) {
	if !slices.ContainsFunc(pod.Spec.Volumes, func(volume corev1.Volume) bool {
		return volume.Name == volumeName && volume.CSI != nil && volume.CSI.VolumeAttributes[v1alpha1.AttributeJobCache] == jobCache
	}) {
		return "", false
	}
	_, annotated := pod.Annotations[v1alpha1.AnnotationFiles]
	for _, container := range containers(pod) {
		// Ours is the last: a user may mount the same volume elsewhere too.
		for _, mount := range slices.Backward(container.VolumeMounts) {
			if mount.Name == volumeName {
				return mount.MountPath, annotated
			}
		}
	}
	return "", false
}
