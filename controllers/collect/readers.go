package collect

import (
	"context"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
)

// Readers deletes the record of a directory's readers once no revision has that directory.
type Readers struct {
	Client    kube.Client
	Revisions *revision.Store
	// Grace is the time between sweeps, and the least age of what they delete: a check writes its revision last.
	Grace time.Duration
}

// Start implements manager.Runnable.
func (r *Readers) Start(ctx context.Context) error {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := r.sweep(ctx); err != nil && ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "Could not delete unused records of readers")
		}
	}, r.Grace)
	return nil
}

func (r *Readers) sweep(ctx context.Context) error {
	records := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMapList"}}
	err := r.Client.Live.List(ctx, records, client.InNamespace(r.Client.Namespace), client.MatchingLabels{kube.LabelKind: revision.ReadersKind})
	if err != nil || len(records.Items) == 0 {
		return err
	}
	var revisions appsv1.ControllerRevisionList
	if err := r.Client.List(ctx, &revisions, client.MatchingLabels{kube.LabelKind: revision.Kind}, client.UnsafeDisableDeepCopy); err != nil {
		return err
	}
	used := map[string]bool{}
	for i := range revisions.Items {
		record, err := r.Revisions.Read(&revisions.Items[i])
		if err != nil {
			return err
		}
		for i := range record.Items {
			used[revision.ReadersName(&record.Items[i])] = true
		}
	}
	for i := range records.Items {
		if record := &records.Items[i]; !used[record.Name] && time.Since(record.CreationTimestamp.Time) > r.Grace {
			if err := remove(ctx, r.Client, record); err != nil {
				return err
			}
		}
	}
	return nil
}
