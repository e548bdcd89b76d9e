// Package kube is the controller's access to the API server.
package kube

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// What the controller keeps in its own namespace.
const (
	// LabelKind says which kind of record an object is.
	LabelKind = "jobcache.dev/kind"
	// AnnotationUnusedSince marks a record that will be collected. Whoever needs the record removes
	// the mark, and that write makes a deletion that was already decided on fail its precondition.
	AnnotationUnusedSince = "jobcache.dev/unused-since"
)

// Client reads from the informers' cache, which may lag, and writes to the API server.
type Client struct {
	client.Client
	// Live reads from the API server.
	Live client.Reader
	// Namespace is the controller's own.
	Namespace string
}

// Own is the key of an object in the controller's namespace.
func (c Client) Own(name string) client.ObjectKey {
	return client.ObjectKey{Namespace: c.Namespace, Name: name}
}

// Find is Get for an object that may be too new for the cache.
func (c Client) Find(ctx context.Context, key client.ObjectKey, into client.Object) error {
	if err := c.Get(ctx, key, into); !apierrors.IsNotFound(err) {
		return err
	}
	return c.Live.Get(ctx, key, into)
}

// Keep takes the mark of disuse off a record, if it has one.
func (c Client) Keep(ctx context.Context, record client.Object) error {
	annotations := record.GetAnnotations()
	if _, marked := annotations[AnnotationUnusedSince]; !marked {
		return nil
	}
	delete(annotations, AnnotationUnusedSince)
	record.SetAnnotations(annotations)
	return c.Update(ctx, record)
}

// IgnoreStale drops the error of a write that was based on an old copy. The newer one will come through the watch.
func IgnoreStale(err error) error {
	if apierrors.IsConflict(err) {
		return nil
	}
	return client.IgnoreNotFound(err)
}
