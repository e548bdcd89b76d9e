// Package collect deletes the pins and revisions that nothing needs any more.
package collect

import (
	"context"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/controllers/kube"
)

// overdue marks an unused record, and reports whether it has now been marked for grace. If not, result says when to look again.
func overdue(ctx context.Context, c kube.Client, record client.Object, grace time.Duration) (due bool, result reconcile.Result, err error) {
	since, marked := unusedSince(record)
	if !marked {
		return false, result, mark(ctx, c, record)
	}
	left := time.Until(since.Add(grace))
	return left <= 0, reconcile.Result{RequeueAfter: max(left, 0)}, nil
}

func unusedSince(record client.Object) (since time.Time, marked bool) {
	since, err := time.Parse(time.RFC3339Nano, record.GetAnnotations()[kube.AnnotationUnusedSince])
	return since, err == nil
}

func mark(ctx context.Context, c kube.Client, record client.Object) error {
	annotations := record.GetAnnotations()
	if annotations == nil {
		annotations = map[string]string{}
	}
	annotations[kube.AnnotationUnusedSince] = time.Now().UTC().Format(time.RFC3339Nano)
	record.SetAnnotations(annotations)
	return kube.IgnoreStale(c.Update(ctx, record))
}

// remove deletes a record, unless somebody has taken the mark off since it was read.
func remove(ctx context.Context, c kube.Client, record client.Object) error {
	return kube.IgnoreStale(c.Delete(ctx, record, client.Preconditions{UID: new(record.GetUID()), ResourceVersion: new(record.GetResourceVersion())}))
}
