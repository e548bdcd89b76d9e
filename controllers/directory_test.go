package controllers_test

import (
	"bytes"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
)

// bucket is a fake S3 bucket of one-byte objects, with its own clock. The S3 source's own tests use a real server.
type bucket struct {
	mu      sync.Mutex
	clock   time.Time
	written map[string]time.Time
}

// bucket returns the server, and a spec of one directory on it.
func (tn *tenant) bucket(paths ...string) (*bucket, v1alpha1.JobCacheSpec) {
	b := &bucket{clock: time.Unix(1e9, 0).UTC(), written: map[string]time.Time{}}
	b.put(paths...)
	server := httptest.NewServer(b)
	tn.Cleanup(server.Close)
	tn.secret("s3", map[string]string{"AWS_ENDPOINT_URL": server.URL})
	return b, withSecret("s3", files("s3://bucket/dir/"))
}

func (b *bucket) put(paths ...string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.clock = b.clock.Add(time.Second)
	for _, path := range paths {
		b.written[path] = b.clock
	}
}

func (b *bucket) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !request.URL.Query().Has("list-type") {
		w.Header().Set("ETag", `"any"`)
		fmt.Fprint(w, "x")
		return
	}
	fmt.Fprint(w, "<ListBucketResult>")
	for _, path := range slices.Sorted(maps.Keys(b.written)) {
		fmt.Fprintf(w, "<Contents><Key>dir/%s</Key><ETag>%d</ETag><Size>1</Size><LastModified>%s</LastModified></Contents>",
			path, b.written[path].Unix(), b.written[path].Format(time.RFC3339))
	}
	fmt.Fprint(w, "</ListBucketResult>")
}

// listing makes the calls by which an agent gets an entry's blobs.
func (a *agent) listing(pod *corev1.Pod, key content.Key) ([]content.Blob, error) {
	request := brokerapi.AccessRequest{Claim: claimOf(pod), Key: key, Streams: true}
	var access brokerapi.Access
	err := a.call(brokerapi.PathAccess, request, &access)
	if err == nil && access.ListingDigest != "" {
		var packed bytes.Buffer
		err = a.call(brokerapi.PathListing, request, &packed)
		access.Listing = packed.Bytes()
	}
	if err != nil {
		return nil, err
	}
	return listing.Collect(listing.FromBytes(access.Listing, "").Blobs())
}

// paths returns the files of an assignment's first item.
func (a *agent) paths(pod *corev1.Pod, assignment brokerapi.Assignment) (paths []string) {
	a.tn.Helper()
	blobs, err := a.listing(pod, assignment.Revision.Items[0].Key)
	require.NoError(a.tn, err)
	for _, blob := range blobs {
		paths = append(paths, blob.Path)
	}
	return paths
}

func TestASmallListingOutlivesItsDirectory(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	bucket, spec := tn.bucket("a.json", "notes.txt", "sub/b.json", "tmp/c.json")
	spec.Files[0].Include, spec.Files[0].Exclude = []string{"*.json"}, []string{"tmp/"}
	tn.resolved("data", spec)
	_, assignment := first.start("first", using("data"), inJob("j"))
	old := assignment.Revision.Items[0]
	assert.Equal(t, content.Directory, old.Kind)
	assert.EqualValues(t, 2, old.Size)

	bucket.put("notes.txt")
	_, same := first.start("unaffected", using("data"))
	assert.Equal(t, assignment.Revision, same.Revision)

	bucket.put("a.json", "new.json")
	pod, _ := second.start("second", using("data"), inJob("j"))
	assert.Equal(t, []string{"a.json", "sub/b.json"}, second.paths(pod, assignment))

	pod, assignment = second.start("new", using("data"))
	assert.Equal(t, []string{"a.json", "new.json", "sub/b.json"}, second.paths(pod, assignment))
	assert.NotEqual(t, old.Key, assignment.Revision.Items[0].Key)
	assert.Equal(t, old.Lineage, assignment.Revision.Items[0].Lineage)
}

func TestALargeListingIsListedAgain(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	bucket, spec := tn.bucket("seed")
	jc := tn.resolved("data", spec) // while it is small, so that only the first replica meets the large listings

	want := []string{"seed"}
	for i := range 3000 {
		var path strings.Builder
		for part := range 7 {
			path.WriteString(string(content.KeyOf(fmt.Sprint(i, "/", part))))
		}
		want = append(want, path.String())
	}
	bucket.put(want...)
	slices.Sort(want)
	_, assignment := first.start("first", using("data"), inJob("j"))
	var listings appsv1.ControllerRevisionList
	require.NoError(t, cluster.api.List(t.Context(), &listings, client.MatchingLabels{kube.LabelKind: revision.ListingKind}))
	require.NotEmpty(t, listings.Items)
	for _, stored := range listings.Items {
		assert.NotEqual(t, revisionObject(jc, assignment.Revision.ID).Name, stored.OwnerReferences[0].Name, "it is too large for the API server")
	}

	bucket.put("newcomer")
	pod, _ := second.start("second", using("data"), inJob("j"))
	assert.Equal(t, want, second.paths(pod, assignment))
	_, err := second.access(pod, assignment.Revision.Items[0].Key)
	assert.ErrorContains(t, err, "agent is too old")

	pod, assignment = first.start("next", using("data"), inJob("next"))
	bucket.put("seed")
	assert.Len(t, first.paths(pod, assignment), len(want)+1, "the replica that listed it remembers")
	pod, _ = second.start("next-elsewhere", using("data"), inJob("next"))
	_, err = second.listing(pod, assignment.Revision.Items[0].Key)
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err), err)
}

func TestWhatADirectoryCannotBeIsRefused(t *testing.T) {
	tn := newTenant(t)
	_, spec := tn.bucket("a")
	item := spec.Files[0].Item
	archive := tn.jobCache("archive", v1alpha1.JobCacheSpec{Archives: []v1alpha1.Archive{{Item: item}}})
	empty := tn.jobCache("empty", v1alpha1.JobCacheSpec{Files: []v1alpha1.File{{Item: item, Include: []string{"*.json"}}}})
	spec.Files[0].SHA256 = someDigest
	summed := tn.jobCache("summed", spec)
	assert.Contains(t, tn.awaitReady(archive, string(fault.InvalidSpec)).Message, "list it under files")
	assert.Contains(t, tn.awaitReady(empty, string(fault.NotFound)).Message, "correct the patterns")
	assert.Contains(t, tn.awaitReady(summed, string(fault.InvalidSpec)).Message, "remove sha256")
}
