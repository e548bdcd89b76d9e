package pin

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"reflect"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/job"
)

// annotationGiven gets a new random value each time that a service's pin is given to a pod.
const annotationGiven = "jobcache.dev/given"

// Give writes a settled pin's copy and revision on a pod, which may then be mounted. It reports whether the pod lacked them.
func (p *Pinner) Give(ctx context.Context, u Use, pin *Pin) (first bool, err error) {
	first = !reflect.DeepEqual(job.PinCopyOf(u.Pod, u.JobCache), pin.copy())
	service := p.Launchers.IsService(u.Job)
	if first || service {
		err = p.writeCopy(ctx, u, pin.copy())
	}
	if err != nil || !service {
		return first, err
	}
	// A move reads the pin, finds no pod with a copy, and writes the pin if that is unchanged.
	// So either it sees this pod's copy, or it fails on this write, or this write shows that it came first.
	object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: p.Client.Namespace, Name: objectName(u.Job, u.JobCache)}}
	err = p.patchMetadata(ctx, object, map[string]any{"annotations": map[string]any{annotationGiven: rand.Text()}})
	if apierrors.IsNotFound(err) {
		return first, errSuperseded
	} else if err != nil {
		return first, err
	}
	now, err := Decode(object)
	if err != nil || now.Serial == pin.Serial {
		return first, err
	}
	if err := p.writeCopy(ctx, u, nil); err != nil {
		return first, err
	}
	return first, errSuperseded
}

// TakeBack removes what Give wrote from a pod that turned out not to get its volume.
func (p *Pinner) TakeBack(ctx context.Context, u Use) error {
	if job.PinCopyOf(u.Pod, u.JobCache) == nil {
		return nil
	}
	return p.writeCopy(ctx, u, nil)
}

func (p *Pinner) writeCopy(ctx context.Context, u Use, pinCopy *job.PinCopy) error {
	var annotation, label any // A null removes the key.
	if pinCopy != nil {
		encoded, err := json.Marshal(pinCopy)
		if err != nil {
			return err
		}
		annotation, label = string(encoded), pinCopy.Revision
	}
	// With the UID, the patch fails on a later pod of the same name.
	metadata := map[string]any{"uid": u.Pod.UID, "annotations": map[string]any{v1alpha1.AnnotationPinPrefix + u.JobCache: annotation}}
	if u.JobCache == job.MainCache(u.Pod) {
		metadata["labels"] = map[string]any{v1alpha1.LabelRevision: label}
	}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: u.Pod.Namespace, Name: u.Pod.Name}}
	if err := p.patchMetadata(ctx, pod, metadata); err != nil {
		return fmt.Errorf("writing the revision on the pod: %w", err)
	}
	return nil
}

func (p *Pinner) patchMetadata(ctx context.Context, object client.Object, metadata map[string]any) error {
	patch, err := json.Marshal(map[string]any{"metadata": metadata})
	if err != nil {
		return err
	}
	return p.Client.Patch(ctx, object, client.RawPatch(types.MergePatchType, patch))
}
