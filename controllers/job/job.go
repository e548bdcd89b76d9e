// Package job says which job a pod belongs to, and which JobCaches it uses.
package job

import (
	"cmp"
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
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

// Identify works out a pod's job from its labels and owners. The pod may be one that is still being admitted,
// so the JobCaches that it uses are given apart.
func (l Launchers) Identify(ctx context.Context, c kube.Client, pod *corev1.Pod, jobCaches []string) (content.Job, error) {
	for range maxOwners {
		owner := owningPod(pod)
		if owner == nil || pod.Labels[v1alpha1.LabelJob] != "" {
			break
		}
		parent, err := Parent(ctx, c, pod)
		if err != nil {
			return content.Job{}, err
		}
		// A notebook runs many Spark applications, but a driver that reads the files too must see what its executors do.
		sharesAll := parent != nil && !slices.ContainsFunc(jobCaches, func(name string) bool { return !Mounts(parent, name) })
		if run, launched := l.runOf(pod); launched && !sharesAll {
			return run, nil
		}
		if parent == nil {
			return named(pod, kindPod, owner.Name, string(owner.UID)), nil
		}
		if stamped, ok := Stamped(parent); ok {
			return stamped, nil
		}
		pod = parent
	}
	if direct, ok := l.direct(pod); ok {
		return direct, nil
	}
	// At admission a pod has no UID yet.
	return named(pod, kindPod, pod.Name, cmp.Or(string(pod.UID), rand.Text())), nil
}

// direct returns the job that a pod's own labels or its controlling owner put it in.
func (l Launchers) direct(pod *corev1.Pod) (content.Job, bool) {
	if label := pod.Labels[v1alpha1.LabelJob]; label != "" {
		return named(pod, kindLabel, label, label), true
	}
	if run, launched := l.runOf(pod); launched {
		return run, true
	}
	return ByController(pod)
}

// ByController returns the job that a pod's controlling owner puts it in, if no label decides.
func ByController(pod *corev1.Pod) (content.Job, bool) {
	if owner := metav1.GetControllerOf(pod); owner != nil {
		return named(pod, owner.Kind, owner.Name, string(owner.UID), pod.Labels[appsv1.ControllerRevisionHashLabelKey]), true
	}
	return content.Job{}, false
}

// Parent returns the pod that owns this one. It is nil if there is none, if that has gone, or if the pod names its job itself.
func Parent(ctx context.Context, c kube.Client, pod *corev1.Pod) (*corev1.Pod, error) {
	owner := owningPod(pod)
	if owner == nil || pod.Labels[v1alpha1.LabelJob] != "" {
		return nil, nil
	}
	parent := &corev1.Pod{}
	err := c.Find(ctx, client.ObjectKey{Namespace: pod.Namespace, Name: owner.Name}, parent)
	if err != nil || parent.UID != owner.UID {
		return nil, client.IgnoreNotFound(err)
	}
	return parent, nil
}

// owningPod returns the reference to a pod that owns object, unless another owner controls it.
func owningPod(object metav1.Object) *metav1.OwnerReference {
	controller := metav1.GetControllerOf(object)
	for _, owner := range object.GetOwnerReferences() {
		if owner.Kind == kindPod && owner.APIVersion == "v1" && (controller == nil || controller.UID == owner.UID) {
			return &owner
		}
	}
	return nil
}

// SameOwner reports whether one object controls both pods.
func SameOwner(a, b *corev1.Pod) bool {
	first, second := metav1.GetControllerOfNoCopy(a), metav1.GetControllerOfNoCopy(b)
	return first != nil && second != nil && first.UID == second.UID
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
	if pod.Labels[v1alpha1.LabelJobID] != job.ID { // It may be a copy of another job's pod.
		delete(pod.Labels, v1alpha1.LabelRevision)
		maps.DeleteFunc(pod.Annotations, func(key, _ string) bool { return strings.HasPrefix(key, v1alpha1.AnnotationPinPrefix) })
	}
	metav1.SetMetaDataLabel(&pod.ObjectMeta, v1alpha1.LabelJobID, job.ID)
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationJobName, job.Kind+"/"+job.Name)
}

// Stamped reads what Stamp wrote.
func Stamped(pod *corev1.Pod) (content.Job, bool) {
	id := pod.Labels[v1alpha1.LabelJobID]
	kind, name, _ := strings.Cut(pod.Annotations[v1alpha1.AnnotationJobName], "/")
	return bounded(id, pod.Namespace, kind, cmp.Or(name, pod.Name)), id != "" && kind != ""
}
