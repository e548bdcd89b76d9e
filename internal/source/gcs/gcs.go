// Package gcs reads gs:// URIs from Google Cloud Storage, through its JSON API.
package gcs

import (
	"cmp"
	"context"
	"encoding/hex"
	"encoding/json"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/objects"
)

const (
	// objectFields keeps users' metadata, which can be large, out of a response.
	objectFields = "name,generation,size,crc32c,timeCreated"
	maxPageBytes = 32 << 20
)

var (
	bucketName       = regexp.MustCompile(`^[a-z0-9][-_.a-z0-9]{1,220}[a-z0-9]$`)
	generationQuery  = regexp.MustCompile(`^generation=(\d{1,19})$`)
	generationNumber = regexp.MustCompile(`^\d{16,19}$`)
)

// Location is what a URI names.
type Location struct {
	Bucket string
	// Key is an object's name, or a directory's prefix.
	Key string
	// generation is empty for the current one.
	generation string
}

// Parse reads gs://bucket/object[?generation=N] or gs://bucket/[prefix/].
func Parse(uri *url.URL) (Location, error) {
	at := Location{Bucket: strings.ToLower(uri.Host), Key: strings.TrimPrefix(uri.Path, "/")}
	if uri.User != nil || !bucketName.MatchString(at.Bucket) {
		return at, fault.New(fault.InvalidSpec, "the URI does not start with a bucket's name: write it like gs://bucket/object")
	}
	if uri.RawQuery != "" {
		found := generationQuery.FindStringSubmatch(uri.RawQuery)
		if found == nil || objects.IsDirectory(at.Key) {
			return at, fault.New(fault.InvalidSpec, "the only query of a gs URI is one object's ?generation=NUMBER: "+
				"write a ? in a name as %%3F, a wildcard under include, and a signed URL with https://")
		}
		at.generation = found[1]
	}
	return at, nil
}

// Immutable reports whether a URI names a generation.
func Immutable(uri *url.URL) bool { return generationQuery.MatchString(uri.RawQuery) }

// TakeGeneration moves a generation from after the # to the query, as Google's tools write gs://bucket/object#N.
// It returns what is left of the fragment.
func TakeGeneration(uri *url.URL, fragment string) string {
	first, rest, _ := strings.Cut(fragment, "#")
	if uri.RawQuery != "" || !generationNumber.MatchString(first) {
		return fragment
	}
	uri.RawQuery = "generation=" + first
	return rest
}

// bucket is the objects.Store of one bucket.
type bucket struct {
	Location
	account
	http *http.Client
}

// New returns the source of a URI that Parse accepts.
func New(config source.Config) (source.Source, error) {
	at, err := Parse(config.URI)
	if err != nil {
		return nil, err
	}
	b := &bucket{Location: at}
	if b.http, err = config.Network.Client(config.Secret.Bytes(caKey)); err != nil {
		return nil, err
	}
	if b.account, err = accountOf(config.Secret, b.http.Transport); err != nil {
		return nil, err
	}
	if config.Renew != nil {
		b.tokens = renewing(config.Renew)
	}
	return objects.NewSource(b, at.Key, config), nil
}

func (b *bucket) objectsURL() string { return b.endpoint.String() + "/storage/v1/b/" + b.Bucket + "/o" }

func (b *bucket) Address(key string) string {
	return b.objectsURL() + "/" + strings.ReplaceAll(url.QueryEscape(key), "+", "%20")
}

func (b *bucket) Close() error {
	b.http.CloseIdleConnections()
	return nil
}

// resource is the API's description of an object.
type resource struct {
	Name, Generation string
	Size             int64 `json:",string"`
	CRC32C           []byte
	// TimeCreated is that of the generation. The field updated also changes with the metadata.
	TimeCreated time.Time
}

func (r resource) object() (objects.Object, error) {
	object := objects.Object{Key: r.Name, Version: r.Generation, Size: r.Size, ModTime: max(r.TimeCreated.Unix(), 0)}
	if len(r.CRC32C) == 4 {
		object.Checksum = "crc32c:" + hex.EncodeToString(r.CRC32C)
	}
	if _, err := strconv.ParseUint(r.Generation, 10, 64); err != nil || r.Size < 0 {
		return object, errNotGCS
	}
	return object, nil
}

var errNotGCS = fault.New(fault.InvalidSpec,
	"the server does not answer as Google Cloud Storage does: check the Secret's "+EndpointKey+", and any proxy")

func (b *bucket) Stat(ctx context.Context, key string) (objects.Object, error) {
	var found resource
	if err := b.getJSON(ctx, key, url.Values{"fields": {objectFields}, "generation": {b.generation}}, &found); err != nil {
		return objects.Object{}, err
	}
	return found.object()
}

func (b *bucket) List(ctx context.Context, prefix, token string, limit int) ([]objects.Object, string, error) {
	var listed struct {
		Kind, NextPageToken string
		Items               []resource
	}
	err := b.getJSON(ctx, "", url.Values{
		"prefix": {prefix}, "pageToken": {token}, "maxResults": {strconv.Itoa(cmp.Or(limit, 1000))},
		"fields": {"kind,nextPageToken,items(" + objectFields + ")"},
	}, &listed)
	if err == nil && listed.Kind != "storage#objects" {
		err = errNotGCS
	}
	page := make([]objects.Object, len(listed.Items))
	for i := 0; err == nil && i < len(page); i++ {
		page[i], err = listed.Items[i].object()
	}
	return page, listed.NextPageToken, err
}

// Get names the generation, so a bucket that keeps old versions still gives the pinned one.
func (b *bucket) Get(ctx context.Context, key, generation, byteRange string) (*http.Response, error) {
	// Unless the request accepts gzip, an object that is stored as gzip is inflated, and its range is ignored.
	header := http.Header{"Accept-Encoding": {"gzip"}}
	if byteRange != "" {
		header.Set("Range", byteRange)
	}
	resp, err := b.get(ctx, key, url.Values{"alt": {"media"}, "generation": {generation}}, header)
	if err != nil {
		return nil, err
	}
	sent, stored := resp.Header.Get("Content-Encoding"), resp.Header.Get("X-Goog-Stored-Content-Encoding")
	switch got := resp.Header.Get("X-Goog-Generation"); {
	case generation != "" && got != generation && got != "":
		err = source.Changed("the generation of %.300q is %.20q, not %s", key, got, generation)
	case stored != "" && strings.EqualFold(sent, "gzip") != strings.EqualFold(stored, "gzip"):
		err = fault.New(fault.SourceUnavailable,
			"%.300q did not arrive in the encoding that it is stored in: turn off compression in the proxy on the way", key)
	default:
		return resp, nil
	}
	_ = resp.Body.Close()
	return nil, err
}

func (b *bucket) getJSON(ctx context.Context, key string, query url.Values, into any) error {
	resp, err := b.get(ctx, key, query, http.Header{"Accept-Encoding": {"identity"}, "Cache-Control": {"no-cache"}})
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return source.DecodeResponse(ctx, resp.Body, maxPageBytes, func(body []byte) error {
		if json.Unmarshal(body, into) != nil {
			return errNotGCS
		}
		return nil
	})
}

// get asks about an object, or for a listing if key is empty, and returns a successful response.
func (b *bucket) get(ctx context.Context, key string, query url.Values, header http.Header) (*http.Response, error) {
	target := b.objectsURL()
	if key != "" {
		target = b.Address(key)
	}
	query.Set("userProject", b.billingProject)
	query.Set("prettyPrint", "false")
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, target+"?"+objects.EncodeQuery(query), nil)
	if err != nil {
		return nil, source.TransportFault(err)
	}
	req.Header = header
	req.Header.Set("User-Agent", "jobcache")
	token, err := b.tokens.Authorize(req)
	if err != nil {
		return nil, err
	}
	resp, err := b.http.Do(req)
	if err != nil {
		return nil, source.TransportFault(err)
	}
	if resp.StatusCode == http.StatusOK || resp.StatusCode == http.StatusPartialContent {
		return resp, nil
	}
	defer resp.Body.Close()
	return nil, b.explain(resp, key, token)
}
