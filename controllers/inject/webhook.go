// Package inject gives a labelled pod its volume, its environment and its scheduling gate.
package inject

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/job"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/placement"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
)

// Path is where the webhook is served.
const Path = "/inject"

const volumeName = "jobcache-items"

// Webhook mutates pods as they are created. It asks no source and writes nothing, and may be called again for the same pod.
type Webhook struct {
	Client  kube.Client
	Pinner  *pin.Pinner
	BaseURI string
}

// Default implements admission.Defaulter.
func (w *Webhook) Default(ctx context.Context, pod *corev1.Pod) error {
	name, labelled := pod.Labels[v1alpha1.LabelUse]
	if !labelled {
		return nil
	}
	if name == "" {
		return fmt.Errorf("the label %s is empty; set it to the name of a JobCache, or remove it", v1alpha1.LabelUse)
	}
	request, err := admission.RequestFromContext(ctx)
	if err != nil {
		return err
	}
	pod.Namespace = request.Namespace
	podsJob, err := job.Identify(ctx, w.Client, pod)
	if err != nil {
		return err
	}
	l, jc, err := w.layout(ctx, podsJob, name)
	if err != nil {
		return err
	}
	if err := l.checkSplit(pod); err != nil {
		return err
	}
	if err := addVolume(pod, name); err != nil {
		return err
	}
	for _, container := range containers(pod) {
		if err := addMount(container, l.mountPath); err != nil {
			return err
		}
		l.setVariables(container)
	}
	job.Stamp(pod, podsJob)
	l.annotate(pod)
	delete(pod.Annotations, v1alpha1.AnnotationEnvironmentChanged) // on a copy of another pod
	placement.Admit(pod, jc.Spec.Placement.Strategy)
	return nil
}

// layout is that of the job's pinned revision if it has one, and else that of the spec as it is now.
// The JobCache is empty if the job has outlived it.
func (w *Webhook) layout(ctx context.Context, podsJob content.Job, name string) (layout, *v1alpha1.JobCache, error) {
	key := client.ObjectKey{Namespace: podsJob.Namespace, Name: name}
	jc := &v1alpha1.JobCache{}
	pinned, unpinned := w.Pinner.Cached(ctx, podsJob, name)
	if unpinned == nil && pinned.Settled {
		return layoutOf(pinned.Record, pinned.Record.MountPath), jc, client.IgnoreNotFound(w.Client.Get(ctx, key, jc))
	}
	missing := w.Client.Live.Get(ctx, key, jc) // live, as it is often applied a moment before its pods
	if missing != nil && !apierrors.IsNotFound(missing) {
		return layout{}, nil, missing
	}
	// A pin that is too new for the cache has the spec's own layout, if the spec was never edited.
	if unpinned == nil || jc.Generation != 1 {
		if pinned, err := w.Pinner.Live(ctx, podsJob, name); err == nil {
			return layoutOf(pinned.Record, pinned.Record.MountPath), jc, nil
		}
	}
	if missing != nil {
		return layout{}, nil, fmt.Errorf("label %s: %w", v1alpha1.LabelUse, revision.Missing(key))
	}
	// An invalid spec admits the pod all the same: it waits, and starts when the spec is mended.
	requests, invalid := revision.Parse(&jc.Spec, w.BaseURI)
	l := layout{mountPath: revision.MountPath(&jc.Spec), partial: invalid != nil}
	for _, request := range requests {
		l.add(request.Name, request.Archive)
	}
	return l, jc, nil
}

// checkSplit refuses split annotations that are malformed, or that name none of the items.
func (l *layout) checkSplit(pod *corev1.Pod) error {
	split, err := placement.SplitOf(pod, l.mountPath)
	if split == nil || l.partial {
		return err
	}
	var names []string
	for _, item := range slices.Concat(l.files, l.archives) {
		names = append(names, path.Base(item))
	}
	if !slices.Contains(names, split.Item) {
		return fmt.Errorf("annotation %s: the volume has no item %.256q; begin the path with one of: %.1024s",
			v1alpha1.AnnotationSplitOf, split.Item, strings.Join(names, ", "))
	}
	return nil
}

func addVolume(pod *corev1.Pod, jobCache string) error {
	volume := corev1.Volume{Name: volumeName, VolumeSource: corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{
		Driver: v1alpha1.DriverName, ReadOnly: new(true), VolumeAttributes: map[string]string{v1alpha1.AttributeJobCache: jobCache},
	}}}
	switch i := slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == volumeName }); {
	case i < 0:
		pod.Spec.Volumes = append(pod.Spec.Volumes, volume)
	case job.IsOurs(pod.Spec.Volumes[i]):
		pod.Spec.Volumes[i] = volume
	default:
		return fmt.Errorf("the pod has a volume named %q, and jobcache needs that name; rename the volume", volumeName)
	}
	return nil
}

func addMount(container *corev1.Container, mountPath string) error {
	for _, mount := range container.VolumeMounts {
		at := path.Clean(mount.MountPath)
		if at == mountPath && mount.Name == volumeName {
			return nil
		}
		// Nothing can be mounted below it either, since a read-only volume has no room for the mount point.
		if at == mountPath || path.Dir(at) == mountPath {
			return fmt.Errorf("container %q mounts the volume %q at %s, and the JobCache's items go in %s; move the mount, or set the JobCache's mountPath",
				container.Name, mount.Name, at, mountPath)
		}
	}
	container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: volumeName, MountPath: mountPath, ReadOnly: true})
	return nil
}

func containers(pod *corev1.Pod) []*corev1.Container {
	var all []*corev1.Container
	for _, list := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range list {
			all = append(all, &list[i])
		}
	}
	return all
}
