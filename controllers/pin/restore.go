package pin

import (
	"context"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

// Restorer immediately recreates the deleted pins and revisions of running pods. It cannot wait for the job's next pod,
// because by then the revision may have been collected or its source may have changed.
type Restorer struct{ Pinner *Pinner }

// nodeReportPollInterval is how often a pod without a copy of its pin is reconciled, until its node reports which
// revision it holds. Polling is cheap, because it reads only the informer cache.
const nodeReportPollInterval = 5 * time.Second

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// Setup adds the controller to mgr. It runs on the leader.
func (r *Restorer) Setup(mgr manager.Manager) error {
	// Each pod is reconciled when it is first seen, to catch deletions that happened while no controller was running.
	firstSeen := predicate.Funcs{
		UpdateFunc: func(event.UpdateEvent) bool { return false },
		DeleteFunc: func(event.DeleteEvent) bool { return false },
	}
	return builder.ControllerManagedBy(mgr).Named("restore").
		For(&corev1.Pod{}, builder.WithPredicates(firstSeen)).
		Watches(&corev1.ConfigMap{}, handler.Funcs{DeleteFunc: r.pinDeleted}).
		Watches(&appsv1.ControllerRevision{}, handler.Funcs{DeleteFunc: r.revisionDeleted}).
		Complete(r)
}

func (r *Restorer) pinDeleted(ctx context.Context, deletion event.DeleteEvent, q queue) {
	pin, err := Decode(deletion.Object.(*corev1.ConfigMap))
	if err != nil {
		return
	}
	var pods corev1.PodList // Reading the cache fails only while shutting down.
	_ = r.Pinner.Client.List(ctx, &pods, client.InNamespace(pin.Job.Namespace),
		client.MatchingFields{job.ByJob: pin.Job.ID}, client.UnsafeDisableDeepCopy)
	for i := range pods.Items {
		q.Add(reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&pods.Items[i])})
	}
}

// revisionDeleted recreates a revision from the watch's last copy of it, if an unfinished pod still uses it.
func (r *Restorer) revisionDeleted(ctx context.Context, deletion event.DeleteEvent, _ queue) {
	object, c := deletion.Object.(*appsv1.ControllerRevision), r.Pinner.Client
	record, err := r.Pinner.Revisions.Read(object)
	if err != nil || metav1.HasAnnotation(object.ObjectMeta, kube.AnnotationUnusedSince) {
		return
	}
	var pods corev1.PodList
	_ = c.List(ctx, &pods, client.MatchingFields{job.ByGivenCache: record.Owner().String()}, client.UnsafeDisableDeepCopy)
	if !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool {
		found := job.PinCopyOf(&pod, job.Reference(pod.Namespace, record.Owner()))
		return found != nil && found.Revision == record.ID && !job.Finished(&pod)
	}) {
		return
	}
	recreated := object.DeepCopy()
	recreated.ObjectMeta = metav1.ObjectMeta{
		Namespace: object.Namespace, Name: object.Name, Labels: recreated.Labels, Annotations: recreated.Annotations,
	}
	if err := c.Create(ctx, recreated); client.IgnoreAlreadyExists(err) != nil {
		log.FromContext(ctx).Error(err, "Could not restore a deleted revision",
			"namespace", record.Namespace, "jobCache", record.JobCache, "revision", record.ID)
	}
}

// Reconcile restores the missing pins of a pod whose volumes are mounted, and the pod's missing copies of them.
func (r *Restorer) Reconcile(ctx context.Context, request reconcile.Request) (result reconcile.Result, err error) {
	pod := &corev1.Pod{}
	if err := r.Pinner.Client.Get(ctx, request.NamespacedName, pod); err != nil {
		return result, client.IgnoreNotFound(err)
	}
	podJob, hasJob := job.FromPod(pod)
	for _, jobCache := range job.Caches(pod) {
		if !hasJob || !hasVolume(pod, jobCache) {
			continue
		}
		done, err := r.restore(ctx, Use{Pod: pod, Job: podJob, JobCache: jobCache})
		if err != nil {
			return reconcile.Result{}, err
		} else if !done {
			result.RequeueAfter = nodeReportPollInterval
		}
	}
	return result, nil
}

// restore restores one pin or copy. done is false while the pod has no copy and its node has not yet reported which
// revision it holds.
func (r *Restorer) restore(ctx context.Context, u Use) (done bool, err error) {
	p, hasCopy := r.Pinner, job.PinCopyOf(u.Pod, u.JobCache) != nil
	pin, err := p.readPin(ctx, p.Client, u.Job, u.JobCache)
	if apierrors.IsNotFound(err) {
		// Only an unexpected error is retried. The job's next pod reports any other.
		if _, err := p.Pin(ctx, u); fault.ReasonOf(err) == fault.Internal {
			return false, err
		}
		return hasCopy, nil
	}
	if err != nil || hasCopy {
		return true, err
	}
	held, err := HeldRevision(ctx, p.Client, u.Job, u.JobCache, u.Pod.Spec.NodeName)
	if held == "" {
		return false, err
	}
	pinCopy := pin.copy()
	pinCopy.Revision = held
	return true, p.writeCopy(ctx, u, pinCopy)
}

// hasVolume reports whether a pod has a JobCache's volume and has not finished.
func hasVolume(pod *corev1.Pod, jobCache string) bool {
	given := job.PinCopyOf(pod, jobCache) != nil || pod.Status.Phase == corev1.PodRunning
	return given && job.Mounts(pod, jobCache) && !job.Finished(pod)
}
