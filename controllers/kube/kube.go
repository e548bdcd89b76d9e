// Package kube is the controller's access to the API server.
package kube

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Metadata on the records (pins, revisions and others) that the controller stores in its own namespace.
const (
	// LabelKind says which kind of record an object is.
	LabelKind = "jobcache.dev/kind"
	// AnnotationUnusedSince marks a record that will be deleted after a grace period. Code that needs the record
	// removes the annotation. That changes the resource version, so a deletion under way fails its precondition.
	AnnotationUnusedSince = "jobcache.dev/unused-since"
)

// Client reads from the informers' cache, which may lag, and writes to the API server.
type Client struct {
	client.Client
	// Live reads from the API server.
	Live client.Reader
	// Namespace is the namespace that the controller runs in.
	Namespace string
}

// Own returns the key of an object in the controller's namespace.
func (c Client) Own(name string) client.ObjectKey {
	return client.ObjectKey{Namespace: c.Namespace, Name: name}
}

// OwnMeta returns the metadata of an object in the controller's namespace.
func (c Client) OwnMeta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: c.Namespace, Name: name}
}

// Find is like Get, but asks the API server if the informer cache does not have the object, which may be too new.
func (c Client) Find(ctx context.Context, key client.ObjectKey, into client.Object) error {
	if err := c.Get(ctx, key, into); !apierrors.IsNotFound(err) {
		return err
	}
	return c.Live.Get(ctx, key, into)
}

// MarkUsed removes AnnotationUnusedSince from a record, if it is there.
func (c Client) MarkUsed(ctx context.Context, record client.Object) error {
	annotations := record.GetAnnotations()
	if _, marked := annotations[AnnotationUnusedSince]; !marked {
		return nil
	}
	delete(annotations, AnnotationUnusedSince)
	record.SetAnnotations(annotations)
	return c.Update(ctx, record)
}

// IsWriteRace reports whether a create or an update failed because another writer came first.
func IsWriteRace(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err)
}

// IgnoreStale returns nil if a write failed because its object has since been changed or deleted. A reconciler need not
// retry then, because the watch will deliver that change.
func IgnoreStale(err error) error {
	if apierrors.IsConflict(err) {
		return nil
	}
	return client.IgnoreNotFound(err)
}
