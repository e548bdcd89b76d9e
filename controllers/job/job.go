// Package job says which job a pod belongs to, and which JobCaches it uses.
package job

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/text"
)

const (
	kindPod   = "Pod"
	kindLabel = "Label"
	// maxOwners ends a chain of pods that own each other.
	maxOwners = 8
)

// Identify works out a pod's job from its labels and owners. The pod may be one that is still being admitted.
func Identify(ctx context.Context, c kube.Client, pod *corev1.Pod) (content.Job, error) {
	for range maxOwners {
		owner := owningPod(pod)
		if owner == nil {
			break
		}
		parent := &corev1.Pod{}
		err := c.Find(ctx, client.ObjectKey{Namespace: pod.Namespace, Name: owner.Name}, parent)
		if apierrors.IsNotFound(err) || err == nil && parent.UID != owner.UID {
			return named(pod, kindPod, owner.Name, string(owner.UID)), nil
		} else if err != nil {
			return content.Job{}, err
		}
		if stamped, ok := Stamped(parent); ok {
			return stamped, nil
		}
		pod = parent
	}
	if label := pod.Labels[v1alpha1.LabelJob]; label != "" {
		return named(pod, kindLabel, label, label), nil
	}
	if owner := metav1.GetControllerOf(pod); owner != nil {
		return named(pod, owner.Kind, owner.Name, string(owner.UID), pod.Labels[appsv1.ControllerRevisionHashLabelKey]), nil
	}
	// At admission a pod has no UID yet.
	return named(pod, kindPod, pod.Name, cmp.Or(string(pod.UID), rand.Text())), nil
}

// owningPod returns the pod whose job this one joins, if there is one.
func owningPod(pod *corev1.Pod) *metav1.OwnerReference {
	if pod.Labels[v1alpha1.LabelJob] != "" {
		return nil
	}
	controller := metav1.GetControllerOf(pod)
	for _, owner := range pod.OwnerReferences {
		if owner.Kind == kindPod && owner.APIVersion == "v1" && (controller == nil || controller.UID == owner.UID) {
			return &owner
		}
	}
	return nil
}

func named(pod *corev1.Pod, kind, name string, identity ...string) content.Job {
	id := content.KeyOf(append([]string{pod.Namespace, kind}, identity...)...)
	return bounded(string(id), pod.Namespace, kind, name)
}

// bounded clips a tenant's text, since it goes into objects that other tenants depend on.
func bounded(id, namespace, kind, name string) content.Job {
	return content.Job{ID: id, Namespace: namespace, Kind: text.Clip(kind, 63), Name: text.Clip(name, 253)}
}

// Stamp writes job on pod. The pod then stays in it whatever becomes of its owners, and the controller's cache sees the pod.
func Stamp(pod *corev1.Pod, job content.Job) {
	metav1.SetMetaDataLabel(&pod.ObjectMeta, v1alpha1.LabelJobID, job.ID)
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationJobName, job.Kind+"/"+job.Name)
}

// Stamped reads what Stamp wrote.
func Stamped(pod *corev1.Pod) (content.Job, bool) {
	id := pod.Labels[v1alpha1.LabelJobID]
	kind, name, _ := strings.Cut(pod.Annotations[v1alpha1.AnnotationJobName], "/")
	return bounded(id, pod.Namespace, kind, cmp.Or(name, pod.Name)), id != "" && kind != ""
}

// Rolls reports whether job is a service, which must keep getting pods even when its pinned bytes are gone.
func Rolls(job content.Job) bool {
	return slices.Contains([]string{"ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet"}, job.Kind)
}
