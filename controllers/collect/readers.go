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
	// byReaders is the index of revisions by the names of their directories' records of readers.
	byReaders = "readers"
	// orphanAge outlasts the longest check, which writes a record of readers before its revision.
	orphanAge = time.Hour
)

// Readers deletes the record of a directory's readers once no revision has that directory.
type Readers struct {
	Client    kube.Client
	Revisions *revision.Store
}

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// Setup adds the collector to mgr.
func (r *Readers) Setup(ctx context.Context, mgr manager.Manager) error {
	deleted := handler.Funcs{DeleteFunc: func(_ context.Context, deleted event.DeleteEvent, q queue) {
		for _, name := range r.namesIn(deleted.Object) {
			q.Add(reconcile.Request{NamespacedName: r.Client.Own(name)})
		}
	}}
	orphans := source.Func(func(ctx context.Context, q queue) error {
		go wait.UntilWithContext(ctx, func(ctx context.Context) { r.enqueueOld(ctx, q) }, orphanAge)
		return nil
	})
	return errors.Join(
		mgr.GetFieldIndexer().IndexField(ctx, &appsv1.ControllerRevision{}, byReaders, r.namesIn),
		builder.ControllerManagedBy(mgr).Named("readers").Watches(&appsv1.ControllerRevision{}, deleted).WatchesRawSource(orphans).Complete(r),
	)
}

func (r *Readers) namesIn(object client.Object) (names []string) {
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

// enqueueOld finds the records of checks that failed later, and so never had a revision.
func (r *Readers) enqueueOld(ctx context.Context, q queue) {
	records := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "SecretList"}}
	err := r.Client.Live.List(ctx, records, client.InNamespace(r.Client.Namespace), client.MatchingLabels{kube.LabelKind: revision.ReadersKind})
	if err != nil && ctx.Err() == nil {
		log.FromContext(ctx).Error(err, "Could not list the records of readers")
	}
	for _, record := range records.Items {
		if time.Since(record.CreationTimestamp.Time) > orphanAge {
			q.Add(reconcile.Request{NamespacedName: r.Client.Own(record.Name)})
		}
	}
}

// Reconcile implements reconcile.Reconciler.
func (r *Readers) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	var users appsv1.ControllerRevisionList
	err := r.Client.List(ctx, &users, client.MatchingFields{byReaders: request.Name}, client.UnsafeDisableDeepCopy)
	if err == nil && len(users.Items) == 0 {
		err = r.Client.Delete(ctx, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: request.Namespace, Name: request.Name}})
	}
	return reconcile.Result{}, client.IgnoreNotFound(err)
}
