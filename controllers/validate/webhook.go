// Package validate tells users of their mistakes as they apply a manifest. It refuses a JobCache that cannot work,
// and warns of labels and annotations that would have no effect. Nothing relies on it, so its webhooks fail open.
package validate

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/prefetch"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/controllers/share"
)

// Where the webhooks are served.
const (
	PathJobCache = "/validate/jobcache"
	PathMetadata = "/validate/metadata"
)

// JobCaches refuses a new or edited spec that the controller would call invalid, whatever its sources hold.
type JobCaches struct {
	Resolver     *revision.Resolver
	MaxRetention time.Duration
}

// ValidateCreate implements admission.Validator.
func (v JobCaches) ValidateCreate(_ context.Context, jc *v1alpha1.JobCache) (admission.Warnings, error) {
	if err := v.Resolver.Validate(&jc.Spec); err != nil {
		return nil, fmt.Errorf("JobCache %q: %w", jc.Name, err)
	}
	if jc.Spec.Prefetch != nil {
		if _, err := prefetch.NodeSelector(jc.Spec.Prefetch); err != nil {
			return nil, fmt.Errorf("JobCache %q: %w", jc.Name, err)
		}
	}
	if _, err := share.Selector(jc); err != nil {
		return nil, fmt.Errorf("JobCache %q: %w", jc.Name, err)
	}
	if retention := jc.Spec.Retention; retention != nil && v.MaxRetention > 0 && retention.Duration > v.MaxRetention {
		return admission.Warnings{fmt.Sprintf("spec.retention counts as %s, which is this cluster's cache.maxRetention; "+
			"to keep the items on nodes for longer, set spec.prefetch", v.MaxRetention)}, nil
	}
	return nil, nil
}

// ValidateUpdate lets an invalid JobCache that is already stored have its metadata changed, and so be deleted.
func (v JobCaches) ValidateUpdate(ctx context.Context, old, jc *v1alpha1.JobCache) (admission.Warnings, error) {
	if equality.Semantic.DeepEqual(old.Spec, jc.Spec) {
		return nil, nil
	}
	return v.ValidateCreate(ctx, jc)
}

// ValidateDelete implements admission.Validator.
func (JobCaches) ValidateDelete(context.Context, *v1alpha1.JobCache) (admission.Warnings, error) {
	return nil, nil
}

// Metadata returns the webhook that warns of an object's labels and annotations. It takes any kind, and refuses none.
func Metadata() http.Handler {
	return &admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, request admission.Request) admission.Response {
		allowed := admission.Allowed("")
		// The chart sends a pod's update only if it sets the label.
		if request.Operation == admissionv1.Update && request.Kind == (metav1.GroupVersionKind{Version: "v1", Kind: "Pod"}) {
			return allowed.WithWarnings("the label " + v1alpha1.LabelUse +
				" has no effect on a pod that already exists; create the pod again with it, or put it in the pod template's labels")
		}
		var object map[string]any
		if json.Unmarshal(request.Object.Raw, &object) != nil {
			return allowed
		}
		return allowed.WithWarnings(warnings(findMetadata("", object))...)
	})}
}
