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

// requests has the CacheEntries that one JobCache has requested, by node and key. They are shared with the informer
// cache, so they must not be changed.
type requests map[string]map[content.Key]*v1alpha1.CacheEntry

func requestsOf(ctx context.Context, cache client.Reader, owner client.ObjectKey) (requests, error) {
	var list v1alpha1.CacheEntryList
	err := cache.List(ctx, &list, client.MatchingFields{byRequester: owner.String()}, client.UnsafeDisableDeepCopy)
	if err != nil {
		return nil, err
	}
	existing := requests{}
	for i := range list.Items {
		spec := &list.Items[i].Spec
		if existing[spec.NodeName] == nil {
			existing[spec.NodeName] = map[content.Key]*v1alpha1.CacheEntry{}
		}
		existing[spec.NodeName][content.Key(spec.Key)] = &list.Items[i]
	}
	return existing, nil
}

// request asks a node for an entry.
func request(ctx context.Context, c kube.Client, owner client.ObjectKey, node *corev1.Node, entry content.Entry) error {
	object := entryobject.New(node, entry)
	var current v1alpha1.CacheEntry
	switch err := c.Get(ctx, client.ObjectKeyFromObject(object), &current); {
	case apierrors.IsNotFound(err):
		object.Spec.RequestedBy = []v1alpha1.JobCacheReference{v1alpha1.JobCacheReference(owner)}
		return c.Create(ctx, object)
	case err != nil:
		return err
	}
	return setRequesters(ctx, c, &current, append(otherRequesters(&current, owner), v1alpha1.JobCacheReference(owner)))
}

// withdraw removes a request. The entry then expires like any other, and its agent deletes the CacheEntry.
func withdraw(ctx context.Context, c kube.Client, owner client.ObjectKey, object *v1alpha1.CacheEntry) error {
	return setRequesters(ctx, c, object, otherRequesters(object, owner))
}

func otherRequesters(object *v1alpha1.CacheEntry, owner client.ObjectKey) []v1alpha1.JobCacheReference {
	return slices.DeleteFunc(slices.Clone(object.Spec.RequestedBy), func(requester v1alpha1.JobCacheReference) bool {
		return client.ObjectKey(requester) == owner
	})
}

func setRequesters(
	ctx context.Context, c kube.Client, object *v1alpha1.CacheEntry, refs []v1alpha1.JobCacheReference,
) error {
	changed := object.DeepCopy()
	changed.Spec.RequestedBy = refs
	return c.Patch(ctx, changed, client.MergeFromWithOptions(object, client.MergeFromWithOptimisticLock{}))
}
