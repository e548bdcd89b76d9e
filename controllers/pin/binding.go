package pin

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/job"
)

// AtBinding has the leader begin a new job's pin when the scheduler binds its first pod. The check of its sources
// then runs while kubelet gets round to the volume. Any sooner, and a pod that waits long for a node would get an old revision.
func (p *Pinner) AtBinding(informers cache.Informers) manager.Runnable {
	return manager.RunnableFunc(func(ctx context.Context) error {
		pods, err := informers.GetInformer(ctx, &corev1.Pod{})
		if err != nil {
			return err
		}
		_, err = pods.AddEventHandler(toolscache.ResourceEventHandlerFuncs{UpdateFunc: func(before, now any) {
			if pod := now.(*corev1.Pod); before.(*corev1.Pod).Spec.NodeName == "" && pod.Spec.NodeName != "" {
				p.begin(ctx, pod)
			}
		}})
		return err
	})
}

// begin does not wait. If it fails, the agent's own call will meet the same failure, and report it.
func (p *Pinner) begin(ctx context.Context, pod *corev1.Pod) {
	podsJob, stamped := job.Stamped(pod)
	if !stamped || pod.Labels[v1alpha1.LabelUse] == "" { // Only the webhook's stamp is surely the pod's own.
		return
	}
	for _, jobCache := range job.Caches(pod) {
		if p.Client.Get(ctx, p.Client.Own(objectName(podsJob, jobCache)), &corev1.ConfigMap{}) != nil {
			go func() { _, _ = p.Pin(ctx, Use{Pod: pod, Job: podsJob, JobCache: jobCache}) }()
		}
	}
}
