package share

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/itemspec"
)

const (
	// byOwner indexes SharedJobCaches by their JobCache's namespace.
	byOwner = "owner"
	// maxPublished is how many of one namespace's JobCaches are shown to others. Each can cost an object in every
	// namespace, which no ResourceQuota of its owner limits.
	maxPublished = 64
	// maxWrites bounds one reconcile's writes, so that an owner who shares with many does not delay the others.
	maxWrites  = 200
	batchDelay = 200 * time.Millisecond
	workers    = 2
)

// Publisher keeps a SharedJobCache in each namespace that a JobCache is shared with. A request's name is that of the
// owner's namespace.
type Publisher struct{ Client kube.Client }

// Setup adds the controller to mgr. It runs on the leader.
func (p *Publisher) Setup(ctx context.Context, mgr manager.Manager) error {
	ownerOf := func(object client.Object) string { return object.(*v1alpha1.SharedJobCache).Status.JobCache.Namespace }
	err := mgr.GetFieldIndexer().IndexField(ctx, &v1alpha1.SharedJobCache{}, byOwner,
		func(object client.Object) []string { return []string{ownerOf(object)} })
	return errors.Join(err, builder.ControllerManagedBy(mgr).Named("shares").
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).
		Watches(&v1alpha1.JobCache{}, kube.EnqueueAfter(batchDelay, func(_ context.Context, jc client.Object) []reconcile.Request {
			return ownerIfSharing(jc.(*v1alpha1.JobCache))
		})).
		Watches(&v1alpha1.SharedJobCache{}, kube.EnqueueAfter(batchDelay, func(_ context.Context, shown client.Object) []reconcile.Request {
			return []reconcile.Request{{NamespacedName: client.ObjectKey{Name: ownerOf(shown)}}}
		})).
		Watches(&corev1.Namespace{}, kube.EnqueueAfter(batchDelay, p.allOwners), builder.WithPredicates(predicate.LabelChangedPredicate{})).
		Complete(p))
}

func ownerIfSharing(jc *v1alpha1.JobCache) []reconcile.Request {
	if jc.Spec.ShareWith == nil {
		return nil
	}
	return []reconcile.Request{{NamespacedName: client.ObjectKey{Name: jc.Namespace}}}
}

func (p *Publisher) allOwners(ctx context.Context, _ client.Object) (owners []reconcile.Request) {
	var list v1alpha1.JobCacheList
	_ = p.Client.List(ctx, &list, client.UnsafeDisableDeepCopy) // Reading the cache fails only while shutting down.
	for i := range list.Items {
		owners = append(owners, ownerIfSharing(&list.Items[i])...)
	}
	return owners
}

// Reconcile brings the SharedJobCaches of one owner up to date.
func (p *Publisher) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	wanted, err := p.wanted(ctx, request.Name)
	if err != nil {
		return reconcile.Result{}, err
	}
	var existing v1alpha1.SharedJobCacheList
	if err := p.Client.List(ctx, &existing, client.MatchingFields{byOwner: request.Name}); err != nil {
		return reconcile.Result{}, err
	}
	var writes []func() error
	for _, shown := range existing.Items {
		key := client.ObjectKeyFromObject(&shown)
		switch status := wanted[key]; {
		case status == nil:
			writes = append(writes, func() error { return p.Client.Delete(ctx, &shown) })
		case !equality.Semantic.DeepEqual(*status, shown.Status):
			shown.Status = *status.DeepCopy()
			writes = append(writes, func() error { return p.Client.Update(ctx, &shown) })
		}
		delete(wanted, key)
	}
	for key, status := range wanted {
		writes = append(writes, func() error {
			return client.IgnoreAlreadyExists(p.Client.Create(ctx, &v1alpha1.SharedJobCache{
				ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name}, Status: *status.DeepCopy(),
			}))
		})
	}
	// Each write causes another reconcile, which makes those past the limit.
	for _, write := range writes[:min(len(writes), maxWrites)] {
		err = cmp.Or(err, kube.IgnoreStale(write()))
	}
	return reconcile.Result{}, err
}

// wanted returns the status of each SharedJobCache that an owner's JobCaches should have.
func (p *Publisher) wanted(ctx context.Context, owner string) (map[client.ObjectKey]*v1alpha1.SharedJobCacheStatus, error) {
	var jobCaches v1alpha1.JobCacheList
	var namespaces corev1.NamespaceList
	err := errors.Join(
		p.Client.List(ctx, &jobCaches, client.InNamespace(owner), client.UnsafeDisableDeepCopy),
		p.Client.List(ctx, &namespaces, client.UnsafeDisableDeepCopy))
	sharing := slices.DeleteFunc(jobCaches.Items, func(jc v1alpha1.JobCache) bool { return jc.Spec.ShareWith == nil })
	slices.SortFunc(sharing, func(a, b v1alpha1.JobCache) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	wanted := map[client.ObjectKey]*v1alpha1.SharedJobCacheStatus{}
	for _, jc := range sharing[:min(len(sharing), maxPublished)] {
		selector, _ := Selector(&jc) // An invalid one is refused at apply.
		status := statusOf(&jc)
		for _, user := range namespaces.Items {
			if user.Name != owner && user.DeletionTimestamp == nil && selector.Matches(labels.Set(user.Labels)) {
				wanted[client.ObjectKey{Namespace: user.Name, Name: v1alpha1.SharedJobCacheName(owner, jc.Name)}] = status
			}
		}
	}
	return wanted, err
}

// statusOf leaves out what changes with each job or check, and the messages, which may quote a URI.
func statusOf(jc *v1alpha1.JobCache) *v1alpha1.SharedJobCacheStatus {
	status := &v1alpha1.SharedJobCacheStatus{
		JobCache:  v1alpha1.JobCacheReference{Namespace: jc.Namespace, Name: jc.Name},
		MountPath: itemspec.MountPath(&jc.Spec), Revision: jc.Status.Revision, Size: jc.Status.Size,
	}
	for _, item := range jc.Status.Items {
		item.LastSeenTime, item.Keys = nil, nil
		status.Items = append(status.Items, item)
	}
	if ready := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionReady); ready != nil {
		status.Conditions = []metav1.Condition{{
			Type: ready.Type, Status: ready.Status, Reason: ready.Reason, LastTransitionTime: ready.LastTransitionTime,
		}}
	}
	return status
}
