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
	"github.com/jobcache/jobcache/internal/job"
)

// annotationGiven is set on a service's pin to a new random value each time the pin is recorded on a pod. The write
// makes a concurrent move fail with a conflict.
const annotationGiven = "jobcache.dev/given"

// RecordOnPod writes a copy of a committed pin, and the revision label, on a pod. The pod's volume may be mounted
// afterwards. first is true if the pod did not have this copy yet.
func (p *Pinner) RecordOnPod(ctx context.Context, u Use, pin *Pin) (first bool, err error) {
	first = !reflect.DeepEqual(job.PinCopyOf(u.Pod, u.JobCache), pin.copy())
	service := p.Launchers.IsService(u.Job)
	if first || service {
		err = p.writeCopy(ctx, u, pin.copy())
	}
	if err != nil || !service {
		return first, err
	}
	// A move reads the pin, checks that no pod has a copy, and then updates the pin if it is unchanged. Writing the pin
	// here closes the race: either the move sees this pod's copy, or its update conflicts with this write, or the move
	// came first and this write returns the new serial.
	object := &corev1.ConfigMap{ObjectMeta: p.Client.OwnMeta(objectName(u.Job, u.JobCache))}
	err = p.patchMetadata(ctx, object, map[string]any{"annotations": map[string]any{annotationGiven: rand.Text()}})
	if apierrors.IsNotFound(err) {
		return first, errSuperseded
	} else if err != nil {
		return first, err
	}
	latest, err := Decode(object)
	if err != nil || latest.Serial == pin.Serial {
		return first, err
	}
	if err := p.writeCopy(ctx, u, nil); err != nil {
		return first, err
	}
	return first, errSuperseded
}

// RemoveFromPod undoes RecordOnPod for a pod that did not get its volume after all.
func (p *Pinner) RemoveFromPod(ctx context.Context, u Use) error {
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
	// The UID makes the patch fail if the pod has been replaced by another with the same name.
	metadata := map[string]any{
		"uid":         u.Pod.UID,
		"annotations": map[string]any{job.PinAnnotation(u.JobCache): annotation},
	}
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
