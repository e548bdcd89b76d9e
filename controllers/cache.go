package controllers

import (
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/inject"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/peers"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/placement"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/job"
)

// cacheOptions configures the informer cache to watch only jobcache's own objects and the pods that use it, and to drop
// the fields that the controller never reads. An object with dropped fields may be patched, but never updated.
func cacheOptions(namespace string) (cache.Options, error) {
	hasJob, err := labels.Parse(v1alpha1.LabelJobID)
	own := func(key, value string) cache.ByObject {
		return cache.ByObject{
			Namespaces: map[string]cache.Config{namespace: {}},
			Label:      labels.SelectorFromSet(labels.Set{key: value}),
		}
	}
	return cache.Options{
		DefaultTransform: cache.TransformStripManagedFields(),
		// Reading any other kind is a bug, and would otherwise start a watch of all objects of that kind.
		ReaderFailOnMissingInformer: true,
		ByObject: map[client.Object]cache.ByObject{
			&corev1.ConfigMap{}:          own(kube.LabelKind, pin.Kind),
			&appsv1.ControllerRevision{}: own(kube.LabelKind, revision.Kind),
			&corev1.Namespace{}:          {Transform: trimmed(trimNamespace)},
			&corev1.Node{}:               {Transform: trimmed(trimNode)},
			&discoveryv1.EndpointSlice{}: own(discoveryv1.LabelServiceName, peers.Service),
			&corev1.Pod{}:                {Label: hasJob, Transform: trimmed(trimPod)},
			&v1alpha1.CacheEntry{}:       {Transform: trimmed(trimEntry)},
		},
	}, err
}

func trimmed[T client.Object](trim func(T)) func(any) (any, error) {
	return func(in any) (any, error) {
		if object, ok := in.(T); ok {
			object.SetManagedFields(nil)
			trim(object)
		}
		return in, nil
	}
}

func trimNamespace(namespace *corev1.Namespace) {
	maps.DeleteFunc(namespace.Annotations, func(key, _ string) bool { return key != v1alpha1.AnnotationQuota })
}

func trimNode(node *corev1.Node) {
	node.Annotations = nil
	node.Status = corev1.NodeStatus{Allocatable: node.Status.Allocatable}
}

func trimEntry(entry *v1alpha1.CacheEntry) {
	for i, ref := range entry.Status.Jobs {
		entry.Status.Jobs[i] = v1alpha1.JobReference{Namespace: ref.Namespace, ID: ref.ID, Revisions: ref.Revisions}
	}
}

func trimPod(pod *corev1.Pod) {
	maps.DeleteFunc(pod.Annotations, func(key, _ string) bool {
		ours := strings.HasPrefix(key, v1alpha1.GroupVersion.Group+"/") ||
			strings.HasPrefix(key, v1alpha1.AnnotationPinPrefix)
		return !ours && key != batchv1.JobCompletionIndexAnnotation && key != inject.UntrustedWorkload
	})
	gated := placement.Gated(pod)
	if !gated {
		pod.Spec.Affinity, pod.Spec.Tolerations, pod.Spec.TopologySpreadConstraints = nil, nil, nil
	}
	pod.Spec.Volumes = slices.Clone(slices.DeleteFunc(pod.Spec.Volumes, func(volume corev1.Volume) bool {
		return !job.IsOurs(volume)
	}))
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i, container := range containers {
			containers[i] = corev1.Container{Name: container.Name, VolumeMounts: container.VolumeMounts}
			if gated {
				containers[i].Resources.Requests = container.Resources.Requests
				containers[i].RestartPolicy = container.RestartPolicy
			}
		}
	}
	conditions := pod.Status.Conditions
	pod.Status = corev1.PodStatus{Phase: pod.Status.Phase}
	if i := slices.IndexFunc(conditions, job.Unschedulable); i >= 0 {
		pod.Status.Conditions = []corev1.PodCondition{{Type: conditions[i].Type, Reason: conditions[i].Reason}}
	}
}
