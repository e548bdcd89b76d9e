package job

import (
	"cmp"
	"context"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/text"
)

const (
	kindJob                   = "Job"
	kindJobSet                = "JobSet"
	kindReplicaSet            = "ReplicaSet"
	kindReplicationController = "ReplicationController"
	kindStatefulSet           = "StatefulSet"
	kindDaemonSet             = "DaemonSet"
	appsV1                    = "apps/v1"
)

// apiVersions has the API version of each kind of owner that the controller has permission to read.
var apiVersions = map[string]string{
	kindPod: "v1", kindReplicationController: "v1", kindJob: "batch/v1",
	kindReplicaSet: appsV1, kindStatefulSet: appsV1, kindDaemonSet: appsV1,
	kindJobSet: "jobset.x-k8s.io/v1alpha2",
}

// Owner is an object that can create a job's pods. Its JSON form is stored in pins.
type Owner struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Name       string `json:"name"`
	// UID is empty if any object of that name counts.
	UID types.UID `json:"uid,omitempty"`
	// RevisionHash is the pods' controller-revision-hash, if they have one.
	RevisionHash string `json:"revisionHash,omitempty"`
}

// State says whether an owner can still create a pod. A job with several owners has the highest of their states.
type State int

// The states.
const (
	Ended State = iota
	Unknown
	Active
)

// OwnerOf returns the owner whose lifetime decides how long the job's pin is kept. It returns nil if the pod has no
// owner, or names its job with a label.
func (l Launchers) OwnerOf(ctx context.Context, live client.Reader, pod *corev1.Pod, job content.Job) (*Owner, error) {
	directJob := ownerOfObject(pod)
	if job.Kind == kindLabel {
		return nil, nil
	}
	kind := l.Of(job).OwnerKind
	found := directJob
	for owner, depth := directJob, 0; kind != "" && owner != nil && depth < maxOwnerDepth; depth++ {
		if owner.Kind == kind {
			found = owner
		}
		object, _, err := owner.read(ctx, live, pod.Namespace)
		if object == nil {
			return found, err
		}
		owner = ownerOfObject(object)
	}
	return found, nil
}

// ownerOfObject returns an object's controlling owner, or else the pod that owns it, or else nil.
func ownerOfObject(object metav1.Object) *Owner {
	ref := cmp.Or(metav1.GetControllerOf(object), owningPod(object))
	if ref == nil {
		return nil
	}
	// A tenant wrote these values, and they are stored in objects that other tenants depend on, so bound their size.
	return &Owner{
		APIVersion: text.Clip(ref.APIVersion, 253), Kind: text.Clip(ref.Kind, 63), Name: text.Clip(ref.Name, 253),
		UID:          types.UID(text.Clip(string(ref.UID), 63)),
		RevisionHash: object.GetLabels()[appsv1.ControllerRevisionHashLabelKey],
	}
}

// OwnerByName returns the owner that a job is named after, or nil if it is named after a label or a pod.
func OwnerByName(job content.Job) *Owner {
	if job.Kind == kindLabel || job.Kind == kindPod {
		return nil
	}
	return &Owner{APIVersion: apiVersions[job.Kind], Kind: job.Kind, Name: job.Name}
}

// read returns the owner's object. If it returns nil, the state is Ended for a deleted owner and Unknown for one that
// cannot be read.
func (o Owner) read(
	ctx context.Context, live client.Reader, namespace string,
) (*unstructured.Unstructured, State, error) {
	if o.APIVersion == "" || o.APIVersion != apiVersions[o.Kind] || len(validation.IsDNS1123Subdomain(o.Name)) > 0 {
		return nil, Unknown, nil
	}
	object := &unstructured.Unstructured{Object: map[string]any{"apiVersion": o.APIVersion, "kind": o.Kind}}
	switch err := live.Get(ctx, client.ObjectKey{Namespace: namespace, Name: o.Name}, object); {
	case apierrors.IsForbidden(err) || meta.IsNoMatchError(err):
		return nil, Unknown, nil
	case apierrors.IsNotFound(err) || err == nil && o.UID != "" && object.GetUID() != o.UID:
		return nil, Ended, nil
	case err != nil:
		return nil, Unknown, err
	}
	return object, Active, nil
}

// StateOf reads owners from the API server, and returns the highest of their states. With no owners it returns Ended.
func StateOf(ctx context.Context, live client.Reader, namespace string, owners ...Owner) (State, error) {
	highest := Ended
	for _, owner := range owners {
		state, err := owner.state(ctx, live, namespace)
		if err != nil || state == Active {
			return state, err
		}
		highest = max(highest, state)
	}
	return highest, nil
}

func (o Owner) state(ctx context.Context, live client.Reader, namespace string) (State, error) {
	object, state, err := o.read(ctx, live, namespace)
	switch {
	case object == nil:
		return state, err
	case object.GetDeletionTimestamp() != nil || o.finished(object):
		return Ended, nil
	case o.revisionName() == "":
		return Active, nil
	}
	// Once the pods' template has left the owner's history, no rollback can bring such pods back.
	revision := &metav1.PartialObjectMetadata{
		TypeMeta: metav1.TypeMeta{APIVersion: appsV1, Kind: "ControllerRevision"},
	}
	err = live.Get(ctx, client.ObjectKey{Namespace: namespace, Name: o.revisionName()}, revision)
	if apierrors.IsNotFound(err) {
		return Ended, nil
	}
	return Active, err
}

func (o Owner) finished(object *unstructured.Unstructured) bool {
	switch o.Kind {
	case kindPod:
		phase, _, _ := unstructured.NestedString(object.Object, "status", "phase")
		return phase == string(corev1.PodSucceeded) || phase == string(corev1.PodFailed)
	case kindJob, kindJobSet:
		conditions, _, _ := unstructured.NestedSlice(object.Object, "status", "conditions")
		return slices.ContainsFunc(conditions, func(value any) bool {
			condition, _ := value.(map[string]any)
			return condition["status"] == "True" &&
				slices.Contains([]any{"Complete", "Completed", "Failed"}, condition["type"])
		})
	}
	return false
}

// revisionName returns the name of the ControllerRevision that holds the pods' template, or "" if the owner keeps none.
func (o Owner) revisionName() string {
	const maxPrefix = 223 // Kubernetes cuts the owner's name to this length.
	switch {
	case o.RevisionHash != "" && o.Kind == kindStatefulSet:
		return o.RevisionHash
	case o.RevisionHash != "" && o.Kind == kindDaemonSet:
		return o.Name[:min(len(o.Name), maxPrefix)] + "-" + o.RevisionHash
	}
	return ""
}

// IsRollback reports whether the owner has gone back to a pod template that a later one had replaced. A user who rolls
// back expects the old bytes too.
func (o Owner) IsRollback(ctx context.Context, live client.Reader, namespace string) (bool, error) {
	if o.Kind == kindReplicaSet {
		object, _, err := o.read(ctx, live, namespace)
		if object == nil {
			return false, err
		}
		for key := range object.GetAnnotations() {
			// A Deployment or an Argo Rollout sets this annotation when it reuses an earlier ReplicaSet.
			if strings.HasSuffix(key, "/revision-history") {
				return true, nil
			}
		}
	}
	if o.revisionName() == "" {
		return false, nil
	}
	history := &metav1.PartialObjectMetadataList{
		TypeMeta: metav1.TypeMeta{APIVersion: appsV1, Kind: "ControllerRevisionList"},
	}
	if err := live.List(ctx, history, client.InNamespace(namespace)); err != nil {
		return false, err
	}
	own := slices.IndexFunc(history.Items, func(item metav1.PartialObjectMetadata) bool {
		return item.Name == o.revisionName()
	})
	return own >= 0 && slices.ContainsFunc(history.Items, func(item metav1.PartialObjectMetadata) bool {
		ref := metav1.GetControllerOf(&item)
		return ref != nil && ref.UID == o.UID && item.CreationTimestamp.After(history.Items[own].CreationTimestamp.Time)
	}), nil
}
