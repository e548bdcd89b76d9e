// Package share decides which namespaces may use a JobCache, and shows each namespace what is shared with it.
package share

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

// Selector returns the namespaces that a JobCache is shared with. An invalid selector matches none.
func Selector(jc *v1alpha1.JobCache) (labels.Selector, error) {
	if jc.Spec.ShareWith == nil {
		return labels.Nothing(), nil
	}
	selector, err := metav1.LabelSelectorAsSelector(jc.Spec.ShareWith.NamespaceSelector)
	if err != nil {
		return labels.Nothing(), fault.New(fault.InvalidSpec, "shareWith.namespaceSelector: %w; correct it", err)
	}
	return selector, nil
}

// Check fails with NotFound unless a reference names a JobCache of the namespace itself, or one that is shared with it.
// It makes the same reads and gives the same error whether or not that JobCache exists, so an outsider cannot tell.
func Check(ctx context.Context, from client.Reader, namespace, reference string) error {
	key := job.Resolve(namespace, reference)
	if key.Namespace == namespace {
		return nil
	}
	var jc v1alpha1.JobCache
	var user corev1.Namespace
	jcErr := from.Get(ctx, key, &jc)
	userErr := from.Get(ctx, client.ObjectKey{Name: namespace}, &user)
	if err := errors.Join(client.IgnoreNotFound(jcErr), client.IgnoreNotFound(userErr)); err != nil {
		return err
	}
	if selector, _ := Selector(&jc); userErr != nil || !selector.Matches(labels.Set(user.Labels)) {
		return Refusal(namespace, reference)
	}
	return nil
}

// Refusal is the error of Check.
func Refusal(namespace, reference string) error {
	key := job.Resolve(namespace, reference)
	return fault.New(fault.NotFound, "namespace %q shares no JobCache %q with namespace %q; "+
		"correct the name, or ask its owner to set spec.shareWith", key.Namespace, key.Name, namespace)
}
