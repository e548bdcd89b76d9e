// Package revision checks a JobCache's sources, and stores the versions that it found as an immutable record, called a
// revision. It also gives agents access to a revision's items.
package revision

import (
	"encoding/json"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/internal/content"
)

// format is the version of Record, of its listings, and of how keys are derived.
const format = 1

// Record is a snapshot of a JobCache's spec, with each item's version. It outlives the JobCache.
type Record struct {
	// ID is a digest of the other fields.
	ID        string        `json:"-"`
	Format    int           `json:"format"`
	Namespace string        `json:"namespace"`
	JobCache  string        `json:"jobCache"`
	MountPath string        `json:"mountPath"`
	Retention time.Duration `json:"retention"`
	Items     []Item        `json:"items"`

	WorkingDirLinks bool `json:"workingDirLinks,omitempty"`
}

// Item is one item of a Record: what agents are told, and how to fetch it.
type Item struct {
	content.Item
	Location Location `json:"location"`
	// Origin is a digest of the server and path that Location resolved to.
	Origin content.Key `json:"origin"`
	// Blob is set for a file or an archive, and Directory otherwise.
	Blob      *content.Blob `json:"blob,omitempty"`
	Directory *Directory    `json:"directory,omitempty"`
	// Classpath is what the item adds to the Java class path, relative to the volume.
	Classpath []string `json:"classpath,omitempty"`
	// MountPath, if set, is where labelled pods see the item besides in the volume.
	MountPath string `json:"mountPath,omitempty"`
}

// Location is where an item is, and which part of it to take.
type Location struct {
	// URI may hold a signature or a password, unless Redacted is set.
	URI string `json:"uri"`
	// Redacted is set if URI was stored without its user info and query. It is a digest of the query.
	Redacted content.Key `json:"redacted,omitempty"`

	Secret         string `json:"secret,omitempty"`
	ServiceAccount string `json:"serviceAccount,omitempty"`
	// Endpoint is the chart's default server for the URI, as it was at the check. A Secret may name another.
	Endpoint string `json:"endpoint,omitempty"`

	Include []string `json:"include,omitempty"`
	Exclude []string `json:"exclude,omitempty"`
}

// Directory identifies a directory's listing, which is stored separately or not at all.
type Directory struct {
	Digest string `json:"digest"`
	// NewestModTime is that of the newest file. When the directory is listed again, newer files are left out.
	NewestModTime int64 `json:"newestModTime,omitempty"`
}

// Owner returns the JobCache that the record was made from.
func (r *Record) Owner() client.ObjectKey {
	return client.ObjectKey{Namespace: r.Namespace, Name: r.JobCache}
}

// Unversioned reports whether the item has no version or digest, so that a change at its source cannot be detected.
func (i *Item) Unversioned() bool {
	return i.Blob != nil && i.Blob.Version == "" && i.Blob.Digest == "" && i.SHA256 == ""
}

// Revision returns the record as agents get it. An unversioned item gets a different key for each salt, so that each
// job fetches its own copy.
func (r *Record) Revision(salt string) content.Revision {
	revision := content.Revision{ID: r.ID, Retention: r.Retention, Items: make([]content.Item, len(r.Items))}
	for i, item := range r.Items {
		if item.Unversioned() {
			// The next response may have another length too.
			item.Key, item.Size = content.KeyOf(string(item.Key), salt), content.UnknownSize
		}
		revision.Items[i] = item.Item
	}
	return revision
}

// Prefetchable returns the items that a node can fetch ahead of a job: those that are versioned and not on demand.
func (r *Record) Prefetchable() (items []content.Item) {
	for _, item := range r.Items {
		if !item.Unversioned() && !item.OnDemand {
			items = append(items, item.Item)
		}
	}
	return items
}

// encode sets the ID, and returns the stored form.
func (r *Record) encode() ([]byte, error) {
	data, err := json.Marshal(r)
	r.ID = string(content.KeyOf(string(data)))[:idLength]
	return data, err
}

// idLength is short to keep `kubectl get` narrow. That is safe, because a record's object is also named after its
// JobCache, so only revisions of the same JobCache could collide.
const idLength = 16
