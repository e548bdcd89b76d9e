package prefetch

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/entryobject"
)

// byRequester indexes CacheEntries by "namespace/name" of each JobCache that asks for them.
const byRequester = "requestedBy"

// Index adds the index that the reconciler needs to the cache.
func Index(ctx context.Context, indexer client.FieldIndexer) error {
	return indexer.IndexField(ctx, &v1alpha1.CacheEntry{}, byRequester, func(object client.Object) (owners []string) {
		for _, requester := range object.(*v1alpha1.CacheEntry).Spec.RequestedBy {
			owners = append(owners, client.ObjectKey(requester).String())
		}
		return owners
	})
}

// requests holds, by node and key, the CacheEntries that one JobCache asks for. They are the cache's own: do not change them.
type requests map[string]map[content.Key]*v1alpha1.CacheEntry

func requestsOf(ctx context.Context, cache client.Reader, owner client.ObjectKey) (requests, error) {
	var list v1alpha1.CacheEntryList
	if err := cache.List(ctx, &list, client.MatchingFields{byRequester: owner.String()}, client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	asked := requests{}
	for i := range list.Items {
		spec := &list.Items[i].Spec
		if asked[spec.NodeName] == nil {
			asked[spec.NodeName] = map[content.Key]*v1alpha1.CacheEntry{}
		}
		asked[spec.NodeName][content.Key(spec.Key)] = &list.Items[i]
	}
	return asked, nil
}

// request asks a node for an entry.
func request(ctx context.Context, c kube.Client, owner client.ObjectKey, node *corev1.Node, entry content.Entry) error {
	object := entryobject.New(node, entry)
	var existing v1alpha1.CacheEntry
	switch err := c.Get(ctx, client.ObjectKeyFromObject(object), &existing); {
	case apierrors.IsNotFound(err):
		object.Spec.RequestedBy = []v1alpha1.JobCacheReference{v1alpha1.JobCacheReference(owner)}
		return c.Create(ctx, object)
	case err != nil:
		return err
	}
	return setRequesters(ctx, c, &existing, append(others(&existing, owner), v1alpha1.JobCacheReference(owner)))
}

// withdraw takes a request back. The entry then expires like any other, and its agent deletes the object.
func withdraw(ctx context.Context, c kube.Client, owner client.ObjectKey, object *v1alpha1.CacheEntry) error {
	return setRequesters(ctx, c, object, others(object, owner))
}

func others(object *v1alpha1.CacheEntry, owner client.ObjectKey) []v1alpha1.JobCacheReference {
	return slices.DeleteFunc(slices.Clone(object.Spec.RequestedBy), func(requester v1alpha1.JobCacheReference) bool {
		return client.ObjectKey(requester) == owner
	})
}

func setRequesters(ctx context.Context, c kube.Client, object *v1alpha1.CacheEntry, requesters []v1alpha1.JobCacheReference) error {
	changed := object.DeepCopy()
	changed.Spec.RequestedBy = requesters
	return c.Patch(ctx, changed, client.MergeFromWithOptions(object, client.MergeFromWithOptimisticLock{}))
}
