package collect

import (
	"context"
	"errors"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
)

const (
	// byReaders indexes revisions by the names of the Secrets that record who may read their directories.
	byReaders = "readers"
	// minOrphanAge is longer than any check. A check writes a readers record before its revision, so a younger record
	// that has no revision may still get one.
	minOrphanAge = time.Hour
)

// Readers deletes the Secret that records which credentials may read a directory, once no revision has that directory.
type Readers struct {
	Client    kube.Client
	Revisions *revision.Store
}

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// Setup adds the collector to mgr.
func (r *Readers) Setup(ctx context.Context, mgr manager.Manager) error {
	deleted := handler.Funcs{DeleteFunc: func(_ context.Context, deleted event.DeleteEvent, q queue) {
		for _, name := range r.readersNamesOf(deleted.Object) {
			q.Add(reconcile.Request{NamespacedName: r.Client.Own(name)})
		}
	}}
	orphans := source.Func(func(ctx context.Context, q queue) error {
		go wait.UntilWithContext(ctx, func(ctx context.Context) { r.enqueueOrphans(ctx, q) }, minOrphanAge)
		return nil
	})
	return errors.Join(
		mgr.GetFieldIndexer().IndexField(ctx, &appsv1.ControllerRevision{}, byReaders, r.readersNamesOf),
		builder.ControllerManagedBy(mgr).Named("readers").
			Watches(&appsv1.ControllerRevision{}, deleted).
			WatchesRawSource(orphans).Complete(r),
	)
}

func (r *Readers) readersNamesOf(object client.Object) (names []string) {
	record, err := r.Revisions.Read(object.(*appsv1.ControllerRevision))
	if err != nil {
		return nil
	}
	for i := range record.Items {
		if name := revision.ReadersName(&record.Items[i]); name != "" {
			names = append(names, name)
		}
	}
	return names
}

// enqueueOrphans queues every old readers record. That finds those whose check failed before it wrote a revision.
func (r *Readers) enqueueOrphans(ctx context.Context, q queue) {
	records := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "SecretList"}}
	err := r.Client.Live.List(ctx, records, client.InNamespace(r.Client.Namespace),
		client.MatchingLabels{kube.LabelKind: revision.ReadersKind})
	if err != nil && ctx.Err() == nil {
		log.FromContext(ctx).Error(err, "Could not list the Secrets that record the readers of directories")
	}
	for _, record := range records.Items {
		if time.Since(record.CreationTimestamp.Time) > minOrphanAge {
			q.Add(reconcile.Request{NamespacedName: r.Client.Own(record.Name)})
		}
	}
}

// Reconcile deletes one readers record, unless a revision needs it.
func (r *Readers) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	var users appsv1.ControllerRevisionList
	err := r.Client.List(ctx, &users, client.MatchingFields{byReaders: request.Name}, client.UnsafeDisableDeepCopy)
	if err == nil && len(users.Items) == 0 {
		err = r.Client.Delete(ctx, &corev1.Secret{ObjectMeta: r.Client.OwnMeta(request.Name)})
	}
	return reconcile.Result{}, client.IgnoreNotFound(err)
}
