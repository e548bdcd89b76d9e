package revision

import (
	"bytes"
	"encoding/json"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

// Revisions and cache disks outlive releases. If a test here fails, the change needs a new format, not new golden files.

func golden(t *testing.T, name string) *appsv1.ControllerRevision {
	data, err := os.ReadFile("testdata/v1/" + name)
	require.NoError(t, err)
	return &appsv1.ControllerRevision{Data: runtime.RawExtension{Raw: data}}
}

func directoryBlobs() []content.Blob {
	return []content.Blob{
		{Path: "a.json", Version: "v1", Size: 1, ModTime: 1700000000, Digest: "git-sha1:0f"},
		{Path: "sub/<é> &.json", Version: "v2", Size: 2, ModTime: 1700000001, Unpack: true},
	}
}

// sample has an item of each kind, with every field that enters a key.
func sample(t *testing.T) *Record {
	const digest = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"
	requests, err := Parse(&v1alpha1.JobCacheSpec{
		Files: []v1alpha1.File{
			{Item: v1alpha1.Item{URI: "https://example.org/lookup.dat#lookup"}},
			{Item: v1alpha1.Item{URI: "https://example.org/unversioned"}},
			{Item: v1alpha1.Item{URI: "s3://bucket/dir/", SecretRef: &v1alpha1.SecretReference{Name: "s3"}}, Include: []string{"*.json"}, Exclude: []string{"tmp/"}},
		},
		Archives: []v1alpha1.Archive{{Item: v1alpha1.Item{URI: "https://example.org/env.tgz?sig=x", SHA256: digest}, StripComponents: 1}},
	}, "")
	require.NoError(t, err)
	files, err := listing.Write(nil, listing.Of(directoryBlobs()...))
	require.NoError(t, err)
	record := &Record{Format: format, Namespace: "team", JobCache: "data", MountPath: "/jobcache", Retention: 10 * time.Minute}
	for i, found := range []source.Resolution{
		{Origin: "file", Version: "v1", Blobs: []content.Blob{{Version: `"v1"`, Size: 6, ModTime: 1700000000}}},
		{Origin: "unversioned", Blobs: []content.Blob{{Size: content.UnknownSize}}},
		{Origin: "directory", Directory: true, Private: true, Listing: files},
		{Origin: "archive", Version: "v2", Private: true, Blobs: []content.Blob{{Version: `"v2"`, Size: 9, Digest: "sha256:" + digest}}},
	} {
		item, _, err := requests[i].newItem(record.Namespace, found)
		require.NoError(t, err)
		record.Items = append(record.Items, item)
	}
	return record
}

func TestARevisionKeepsItsFormat(t *testing.T) {
	record, stored := sample(t), golden(t, "revision.json")
	written, err := record.encode()
	require.NoError(t, err)
	assert.JSONEq(t, string(stored.Data.Raw), string(written))

	stored.Name = ObjectName(record.Owner(), record.ID)
	assert.Equal(t, "revision-b86fc51be92a506e7d2376e90967a9a7-e30264b50cd355db", stored.Name)
	read, err := decode(stored)
	require.NoError(t, err)
	assert.Equal(t, record, read)
}

func TestEntriesKeepTheirKeys(t *testing.T) {
	keys := map[string][]content.Key{}
	for _, item := range sample(t).Revision("a job's serial").Items {
		keys[item.Name] = []content.Key{item.Key, item.DigestKey, item.Lineage}
	}
	derived, err := json.Marshal(map[string]any{"format": format, "keys": keys})
	require.NoError(t, err)
	assert.JSONEq(t, string(golden(t, "keys.json").Data.Raw), string(derived))
}

func TestAStoredListingStaysReadable(t *testing.T) {
	packed, err := decodeListing(golden(t, "listing.json"))
	require.NoError(t, err)
	blobs, err := listing.Collect(listing.FromBytes(packed, "").Blobs())
	require.NoError(t, err)
	assert.Equal(t, directoryBlobs(), blobs)
}

func TestALaterFormatIsRefused(t *testing.T) {
	later := func(name string) *appsv1.ControllerRevision {
		object := golden(t, name)
		object.Data.Raw = bytes.Replace(object.Data.Raw, []byte(`"format": 1`), []byte(`"format": 2`), 1)
		return object
	}
	_, err := decode(later("revision.json"))
	assert.ErrorContains(t, err, "has format 2")
	_, err = decodeListing(later("listing.json"))
	assert.ErrorContains(t, err, "has format 2")
}
