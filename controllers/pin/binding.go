package pin

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
)

// PinAtBinding returns a runnable that pins a new job as soon as the scheduler binds its first pod, so that the sources
// are checked while kubelet prepares the pod. Pinning earlier would give an old revision to a pod that waits a long
// time for a node. It runs on the leader.
func (p *Pinner) PinAtBinding(informers cache.Informers) manager.Runnable {
	return manager.RunnableFunc(func(ctx context.Context) error {
		pods, err := informers.GetInformer(ctx, &corev1.Pod{})
		if err != nil {
			return err
		}
		_, err = pods.AddEventHandler(toolscache.ResourceEventHandlerFuncs{UpdateFunc: func(before, now any) {
			if pod := now.(*corev1.Pod); before.(*corev1.Pod).Spec.NodeName == "" && pod.Spec.NodeName != "" {
				p.startPinning(ctx, pod)
			}
		}})
		return err
	})
}

// startPinning pins the pod's job in the background. Errors are dropped, because the agent's own call will get the same
// error and report it.
func (p *Pinner) startPinning(ctx context.Context, pod *corev1.Pod) {
	podJob, hasJob := job.FromPod(pod)
	// Without this label the pod never went through the webhook, so its job may have been copied from another pod.
	if !hasJob || pod.Labels[v1alpha1.LabelUse] == "" {
		return
	}
	for _, jobCache := range job.Caches(pod) {
		if p.Client.Get(ctx, p.Client.Own(objectName(podJob, jobCache)), &corev1.ConfigMap{}) != nil {
			go func() { _, _ = p.Pin(ctx, Use{Pod: pod, Job: podJob, JobCache: jobCache}) }()
		}
	}
}
