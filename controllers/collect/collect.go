// Package collect deletes the pins and revisions that nothing needs any more.
package collect

import (
	"context"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/controllers/kube"
)

// gracePeriodOver reports whether a record has been marked as unused for at least grace. It marks a record that has no
// mark yet. If the period is not over, result says when to reconcile again.
func gracePeriodOver(
	ctx context.Context, c kube.Client, record client.Object, grace time.Duration,
) (over bool, result reconcile.Result, err error) {
	since, marked := unusedSince(record)
	if !marked {
		return false, result, markUnused(ctx, c, record)
	}
	left := time.Until(since.Add(grace))
	return left <= 0, reconcile.Result{RequeueAfter: max(left, 0)}, nil
}

func unusedSince(record client.Object) (since time.Time, marked bool) {
	since, err := time.Parse(time.RFC3339Nano, record.GetAnnotations()[kube.AnnotationUnusedSince])
	return since, err == nil
}

func markUnused(ctx context.Context, c kube.Client, record client.Object) error {
	annotations := record.GetAnnotations()
	if annotations == nil {
		annotations = map[string]string{}
	}
	annotations[kube.AnnotationUnusedSince] = time.Now().UTC().Format(time.RFC3339Nano)
	record.SetAnnotations(annotations)
	return kube.IgnoreStale(c.Update(ctx, record))
}

// deleteIfUnchanged deletes a record, unless it has changed since it was read, as it does when it is marked as used.
func deleteIfUnchanged(ctx context.Context, c kube.Client, record client.Object) error {
	unchanged := client.Preconditions{UID: new(record.GetUID()), ResourceVersion: new(record.GetResourceVersion())}
	return kube.IgnoreStale(c.Delete(ctx, record, unchanged))
}
