package status

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

// jobCache returns the JobCache to report on. For a shared one, that is what the user's own namespace is shown of it,
// under the name OWNER/NAME.
func (o *observer) jobCache(ctx context.Context) (*v1alpha1.JobCache, error) {
	if !job.IsShared(o.name) {
		return o.JobCache(ctx, o.name)
	}
	if !job.IsReference(o.name) {
		return nil, fmt.Errorf("%q cannot be a JobCache's name; give NAME, or OWNER/NAME for a shared one, in lower case", o.name)
	}
	owner, shared := job.Resolve(o.Namespace, o.name), &v1alpha1.SharedJobCache{}
	err := o.Client.Get(ctx, client.ObjectKey{Namespace: o.Namespace, Name: v1alpha1.SharedJobCacheName(owner.Namespace, owner.Name)}, shared)
	if apierrors.IsNotFound(err) { // Its pods are still worth showing.
		err, shared.Status.Conditions = nil, []metav1.Condition{{
			Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: string(fault.NotFound),
			Message: fmt.Sprintf("it is not shared with namespace %q; `kubectl get sjc` lists those that are", o.Namespace),
		}}
	}
	return &v1alpha1.JobCache{
		ObjectMeta: metav1.ObjectMeta{Namespace: o.Namespace, Name: o.name},
		Status: v1alpha1.JobCacheStatus{
			Revision: shared.Status.Revision, Size: shared.Status.Size, Items: shared.Status.Items, Conditions: shared.Status.Conditions,
		},
	}, err
}
