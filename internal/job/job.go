// Package job decides which job a pod belongs to, and which JobCaches it uses. A job is a set of pods that must all see
// the same bytes, such as the pods of one Job or of one ReplicaSet.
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
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/text"
)

const (
	kindPod   = "Pod"
	kindLabel = "Label"
	// maxOwnerDepth limits the walk up a pod's owners, which could form a cycle.
	maxOwnerDepth = 8
)

// Finder reads an object, even one that is too new for an informer cache.
type Finder interface {
	Find(ctx context.Context, key client.ObjectKey, into client.Object) error
}

// Identify works out a pod's job from its labels and owners. jobCaches lists the JobCaches that the pod uses. It is a
// parameter because a pod that is still being admitted does not have its volumes yet.
func (l Launchers) Identify(
	ctx context.Context, c Finder, pod *corev1.Pod, jobCaches []string,
) (content.Job, error) {
	for range maxOwnerDepth {
		owner := owningPod(pod)
		if owner == nil || pod.Labels[v1alpha1.LabelJob] != "" {
			break
		}
		parent, err := Parent(ctx, c, pod)
		if err != nil {
			return content.Job{}, err
		}
		// A launcher's labels usually win over the owning pod, since one notebook runs many Spark applications. But if
		// the owning pod mounts the same JobCaches, as a Spark driver may, it must see the same bytes as its executors.
		sharesAll := parent != nil &&
			!slices.ContainsFunc(jobCaches, func(name string) bool { return !Mounts(parent, name) })
		if run, launched := l.jobOf(pod); launched && !sharesAll {
			return run, nil
		}
		if parent == nil {
			return newJob(pod, kindPod, owner.Name, string(owner.UID)), nil
		}
		if parentsJob, ok := FromPod(parent); ok {
			return parentsJob, nil
		}
		pod = parent
	}
	if directJob, ok := l.directJob(pod); ok {
		return directJob, nil
	}
	// At admission a pod has no UID yet.
	return newJob(pod, kindPod, pod.Name, cmp.Or(string(pod.UID), rand.Text())), nil
}

// directJob returns the job given by a pod's own labels or its controlling owner, ignoring any pod that owns it.
func (l Launchers) directJob(pod *corev1.Pod) (content.Job, bool) {
	if label := pod.Labels[v1alpha1.LabelJob]; label != "" {
		return newJob(pod, kindLabel, label, label), true
	}
	if run, launched := l.jobOf(pod); launched {
		return run, true
	}
	return ByController(pod)
}

// ByController returns the job that a pod would be in by its controlling owner alone.
func ByController(pod *corev1.Pod) (content.Job, bool) {
	if owner := metav1.GetControllerOf(pod); owner != nil {
		templateHash := pod.Labels[appsv1.ControllerRevisionHashLabelKey]
		return newJob(pod, owner.Kind, owner.Name, string(owner.UID), templateHash), true
	}
	return content.Job{}, false
}

// Parent returns the pod that owns this one. It returns nil if there is none, if it has been deleted, or if this pod
// names its job with a label.
func Parent(ctx context.Context, c Finder, pod *corev1.Pod) (*corev1.Pod, error) {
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

func newJob(pod *corev1.Pod, kind, name string, identity ...string) content.Job {
	id := content.KeyOf(append([]string{pod.Namespace, kind}, identity...)...)
	return clipped(string(id), pod.Namespace, kind, name)
}

// clipped returns a Job with its kind and name cut short. A tenant chooses those, and they are stored in objects that
// other tenants depend on, so their size must be bounded.
func clipped(id, namespace, kind, name string) content.Job {
	return content.Job{ID: id, Namespace: namespace, Kind: text.Clip(kind, 63), Name: text.Clip(name, 253)}
}

// SetOnPod records the job in the pod's labels and annotations. The pod then stays in that job whatever happens to its
// owners. The controller watches only pods with this label.
func SetOnPod(pod *corev1.Pod, job content.Job) {
	if pod.Labels[v1alpha1.LabelJobID] != job.ID {
		// The pod may be a copy of another job's pod, so remove that job's pins.
		delete(pod.Labels, v1alpha1.LabelRevision)
		maps.DeleteFunc(pod.Annotations, func(key, _ string) bool {
			return strings.HasPrefix(key, v1alpha1.AnnotationPinPrefix)
		})
	}
	metav1.SetMetaDataLabel(&pod.ObjectMeta, v1alpha1.LabelJobID, job.ID)
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationJobName, job.Kind+"/"+job.Name)
}

// FromPod returns the job that SetOnPod recorded on a pod, and whether there is one.
func FromPod(pod *corev1.Pod) (content.Job, bool) {
	id := pod.Labels[v1alpha1.LabelJobID]
	kind, name, _ := strings.Cut(pod.Annotations[v1alpha1.AnnotationJobName], "/")
	return clipped(id, pod.Namespace, kind, cmp.Or(name, pod.Name)), id != "" && kind != ""
}
