// Package revision checks a JobCache's sources, and keeps what it found as an immutable record.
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
	// Origin is a digest of the place that Location really led to.
	Origin content.Key `json:"origin"`
	// Blob is set for a file or an archive, and Directory otherwise.
	Blob      *content.Blob `json:"blob,omitempty"`
	Directory *Directory    `json:"directory,omitempty"`
	// Classpath is what the item adds to the Java class path, relative to the volume.
	Classpath []string `json:"classpath,omitempty"`
}

// Location is where an item is, and which part of it to take.
type Location struct {
	// URI may hold a signature or a password, unless Redacted is set.
	URI string `json:"uri"`
	// Redacted is set where URI is stored without its user info and query. It is a digest of the query.
	Redacted content.Key `json:"redacted,omitempty"`

	Secret  string   `json:"secret,omitempty"`
	Include []string `json:"include,omitempty"`
	Exclude []string `json:"exclude,omitempty"`
}

// Directory stands for a listing, which may be too large for the API server.
type Directory struct {
	Digest string `json:"digest"`
	// NewestModTime tells a later listing's newcomers from the files that were pinned.
	NewestModTime int64 `json:"newestModTime,omitempty"`
}

// Owner is the JobCache that the record was made from.
func (r *Record) Owner() client.ObjectKey {
	return client.ObjectKey{Namespace: r.Namespace, Name: r.JobCache}
}

// Unversioned reports whether nothing tells this item's bytes from those that the source will have tomorrow.
func (i *Item) Unversioned() bool {
	return i.Blob != nil && i.Blob.Version == "" && i.Blob.Digest == "" && i.SHA256 == ""
}

// Revision is what an agent is told. Unversioned items get keys of their own for each salt, and so are fetched anew.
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

// Prefetchable returns the items that a node can fetch before it knows the job, or what that reads.
func (r *Record) Prefetchable() (items []content.Item) {
	for _, item := range r.Items {
		if !item.Unversioned() && !item.OnDemand {
			items = append(items, item.Item)
		}
	}
	return items
}

// seal sets the ID, and returns the stored form.
func (r *Record) seal() ([]byte, error) {
	data, err := json.Marshal(r)
	r.ID = string(content.KeyOf(string(data)))[:idLength]
	return data, err
}

// idLength keeps `kubectl get` narrow. A record's object is named after its JobCache too, so only one JobCache's revisions can collide.
const idLength = 16
