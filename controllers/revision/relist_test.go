package revision

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

// The first release put no time in the version of an S3 object whose ETag is no digest.
func TestAnS3ListingThatWasPinnedByETagsAloneIsRecovered(t *testing.T) {
	const pinnedAt = 1_700_000_000
	var modified atomic.Int64
	modified.Store(pinnedAt)
	gateway := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		at := time.Unix(modified.Load(), 0).UTC()
		if r.URL.Query().Has("list-type") {
			_, _ = fmt.Fprintf(w, "<ListBucketResult><Contents><Key>dir/a</Key><ETag>etag</ETag><Size>4</Size>"+
				"<LastModified>%s</LastModified></Contents></ListBucketResult>", at.Format(time.RFC3339))
			return
		}
		w.Header().Set("ETag", `"etag"`)
		http.ServeContent(w, r, "", at, strings.NewReader("data"))
	}))
	defer gateway.Close()
	secret := source.Secret{"AWS_ENDPOINT_URL": []byte(gateway.URL)}
	item, _, err := resolveURI(t, "s3://bucket/dir/", false, secret)
	require.NoError(t, err)
	pinned, err := listing.Write(nil, listing.Of(content.Blob{Path: "a", Version: "etag", Size: 4, ModTime: pinnedAt}))
	require.NoError(t, err)
	item.Directory.Digest = pinned.Digest

	packed, err := NewAccess(loopbackResolver(t)).relist(t.Context(), &Record{}, &item, credentials{secret: secret})
	require.NoError(t, err)
	want, _ := pinned.Bytes()
	assert.Equal(t, want, packed)

	modified.Add(-1)
	_, err = NewAccess(loopbackResolver(t)).relist(t.Context(), &Record{}, &item, credentials{secret: secret})
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err), "a file of another time may have other bytes")
}
