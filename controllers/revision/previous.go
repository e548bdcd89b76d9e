package revision

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// HTTP servers behind one address may each give the same bytes a different ETag and Last-Modified. So a check starts
// from what the last one found, and does not make a new revision just because it reached another server.

// previousItems returns the items of the status's revision, if it can be read.
func (c *Checker) previousItems(ctx context.Context, jc *v1alpha1.JobCache) []Item {
	// After a checksum mismatch, start afresh. A repaired file then gets a new key, which nodes fetch at once, whereas
	// they would wait for minutes before retrying the old one.
	ready := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionReady)
	if jc.Status.Revision == "" || ready != nil && ready.Reason == string(fault.ChecksumMismatch) {
		return nil
	}
	record, err := c.Store.Load(ctx, client.ObjectKeyFromObject(jc), jc.Status.Revision)
	if err != nil {
		return nil
	}
	return record.Items
}

// findPrevious remembers the last revision's item that named the same HTTP file with the same settings.
func (r *Request) findPrevious(items []Item) {
	at := slices.IndexFunc(items, func(item Item) bool {
		return item.OverHTTP() && item.Blob != nil && item.Name == r.Name && item.URI == source.Redact(r.URI) &&
			item.SHA256 == r.SHA256 && (item.Kind == content.Archive) == r.Archive &&
			item.StripComponents == r.StripComponents && item.OnDemand == r.OnDemand
	})
	if at >= 0 {
		r.previous = &items[at]
	}
}

func (r *Request) previousBlob() *content.Blob {
	if r.previous == nil {
		return nil
	}
	return r.previous.Blob
}

// reusePrevious gives an item its previous version and key, if its ETag or its digest shows that the bytes are the
// same.
func (r *Request) reusePrevious(item *Item) {
	old := r.previous
	if old == nil {
		return
	}
	sameDigest := r.Checksummed() && old.DigestKey == item.DigestKey && old.Blob.Digest == item.Blob.Digest &&
		old.Namespace == item.Namespace && old.Size == item.Size
	if sameDigest || old.Key == item.Key {
		blob := *old.Blob
		blob.Target = item.Blob.Target // It is no part of the key.
		item.Key, item.Version, item.Blob, item.Origin = old.Key, old.Version, &blob, old.Origin
	}
}
