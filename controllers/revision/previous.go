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

// HTTP servers behind one address may each give the same bytes their own ETag and Last-Modified.
// So a check starts from what the last one found, and makes no new revision for having reached another server.

// previousItems returns the items of the status's revision, if it can be read.
func (c *Checker) previousItems(ctx context.Context, jc *v1alpha1.JobCache) []Item {
	// Nodes wait for minutes before they try a mismatched entry again. A repaired file should be a new one.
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

// findPrevious notes the earlier item that named the same HTTP file, in the same way.
func (r *Request) findPrevious(items []Item) {
	at := slices.IndexFunc(items, func(item Item) bool {
		return item.OverHTTP() && item.Blob != nil && item.Name == r.Name && item.URI == source.Redact(r.uri) &&
			item.SHA256 == r.sha256 && (item.Kind == content.Archive) == r.Archive &&
			item.StripComponents == r.stripComponents && item.OnDemand == r.onDemand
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

// keepPrevious gives an item its earlier version and key if the bytes are the same: by their ETag, or by a digest.
func (r *Request) keepPrevious(item *Item) {
	old := r.previous
	if old == nil {
		return
	}
	sameDigest := r.checksummed() && old.DigestKey == item.DigestKey && old.Blob.Digest == item.Blob.Digest &&
		old.Namespace == item.Namespace && old.Size == item.Size
	if sameDigest || old.Key == item.Key {
		blob := *old.Blob
		blob.Target = item.Blob.Target // It is no part of the key.
		item.Key, item.Version, item.Blob, item.Origin = old.Key, old.Version, &blob, old.Origin
	}
}
