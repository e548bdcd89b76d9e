// Package azure reads az://, abfs[s]:// and wasb[s]:// URIs from Azure Blob Storage, through its REST API.
package azure

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/hex"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/objects"
)

// versionSeparator parts a version's ETag from its id, which it has only if the account keeps versions.
const versionSeparator = "@"

// container is the objects.Store of one container.
type container struct {
	Location
	account
	http *http.Client
	// replaced is the pinned version that was last seen not to be its blob's current one.
	replaced atomic.Pointer[string]
}

// New returns the source of a URI that Parse accepts.
func New(config source.Config) (source.Source, error) {
	at, err := Parse(config.URI)
	if err != nil {
		return nil, err
	}
	c := &container{Location: at}
	if c.http, err = config.Network.Client(config.Secret.Bytes(caKey)); err != nil {
		return nil, err
	}
	if c.account, err = accountOf(at, config.Secret, c.http.Transport); err != nil {
		return nil, err
	}
	return objects.NewSource(c, at.Key, config), nil
}

func (c *container) Address(key string) string {
	return strings.TrimSuffix(c.endpoint.String()+"/"+c.Container+"/"+s3utils.EncodePath(key), "/")
}

func (c *container) Close() error {
	c.http.CloseIdleConnections()
	return nil
}

// properties describe a blob. A listing has them as elements, and a response about one blob as headers.
type properties struct {
	Etag, BlobType, AccessTier, ResourceType string
	Size                                     int64  `xml:"Content-Length"`
	Modified                                 string `xml:"Last-Modified"`
	MD5                                      string `xml:"Content-MD5"`
}

// folderMarks are the metadata with which a hierarchical namespace, or Hadoop, makes an empty blob a folder.
var folderMarks = []string{"hdi_isfolder", "asv_isfolder"}

func (p properties) object(key, id string, markedFolder bool) (objects.Object, error) {
	object := objects.Object{
		Key: key, Version: etagOf(p.Etag), Size: p.Size,
		Folder: p.Size == 0 && (markedFolder || p.ResourceType == "directory"),
	}
	if object.Version == "" || strings.ContainsAny(object.Version, " "+versionSeparator) || p.Size < 0 {
		return object, errNotAzure
	}
	if versionID.MatchString(id) {
		object.Version += versionSeparator + id
	}
	if modified, err := http.ParseTime(p.Modified); err == nil {
		object.ModTime = modified.Unix()
	}
	// Other kinds of blob are changed in place, and keep the MD5 that they had before.
	if md5, err := base64.StdEncoding.DecodeString(p.MD5); err == nil && len(md5) == 16 && p.BlobType == "BlockBlob" {
		object.Checksum = "md5:" + hex.EncodeToString(md5)
	}
	if p.AccessTier == "Archive" {
		object.Unreadable = fault.New(fault.AccessDenied, "%.300q cannot be read: %s", key, archivedRemedy)
	}
	return object, nil
}

// etagOf removes an ETag's quotes, which it has in a header and not in a listing.
func etagOf(text string) string { return strings.Trim(text, `"`) }

func (c *container) Stat(ctx context.Context, key string) (objects.Object, error) {
	resp, err := c.send(ctx, http.MethodHead, key, url.Values{"versionid": {c.VersionID}}, http.Header{})
	if err != nil {
		return objects.Object{}, err
	}
	defer resp.Body.Close()
	get, folder := resp.Header.Get, false
	if c.VersionID != "" && get("X-Ms-Version-Id") != c.VersionID {
		return objects.Object{}, fault.New(fault.NotFound, "the server has no version %s of %.300q: check the URI's versionid", c.VersionID, key)
	}
	for _, mark := range folderMarks {
		folder = folder || strings.EqualFold(get("X-Ms-Meta-"+mark), "true")
	}
	return properties{
		Etag: get("ETag"), Size: resp.ContentLength, Modified: get("Last-Modified"), MD5: get("Content-MD5"),
		BlobType: get("X-Ms-Blob-Type"), AccessTier: get("X-Ms-Access-Tier"), ResourceType: get("X-Ms-Resource-Type"),
	}.object(key, get("X-Ms-Version-Id"), folder)
}

// Get asks for the current version first, since not every credential that can read it can name a version.
func (c *container) Get(ctx context.Context, key, version, byteRange string) (*http.Response, error) {
	etag, id, _ := strings.Cut(version, versionSeparator)
	name := key + " " + version
	if replaced := c.replaced.Load(); c.VersionID != "" || replaced != nil && *replaced == name {
		return c.read(ctx, key, etag, cmp.Or(c.VersionID, id), byteRange)
	}
	resp, err := c.read(ctx, key, etag, "", byteRange)
	if id == "" || fault.ReasonOf(source.GoneIsChanged(err)) != fault.SourceChanged {
		return resp, err
	}
	resp, oldErr := c.read(ctx, key, etag, id, byteRange)
	switch {
	case oldErr == nil:
		c.replaced.Store(&name)
		return resp, nil
	case fault.Is(oldErr, fault.Transient):
		return nil, oldErr // The pinned version may well be there.
	}
	return nil, err
}

// read gets the version with an id. With no id it gets the current one, which must have etag unless that is empty.
func (c *container) read(ctx context.Context, key, etag, id, byteRange string) (*http.Response, error) {
	header := http.Header{}
	if byteRange != "" {
		header.Set("Range", byteRange)
	}
	if etag != "" && id == "" {
		header.Set("If-Match", `"`+etag+`"`)
	}
	resp, err := c.send(ctx, http.MethodGet, key, url.Values{"versionid": {id}}, header)
	if err != nil {
		return nil, err
	}
	// Not every server or proxy honours a condition or a version id.
	if got := etagOf(resp.Header.Get("ETag")); etag != "" && got != etag && (id == "" || resp.Header.Get("X-Ms-Version-Id") != id) {
		_ = resp.Body.Close()
		return nil, source.Changed("the ETag of %.300q is %.80q, not %.80q", key, got, etag)
	}
	return resp, nil
}

// send asks about a blob, or about the container if key is empty, and returns a successful response.
func (c *container) send(ctx context.Context, method, key string, query url.Values, header http.Header) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.Address(key), nil)
	if err != nil {
		return nil, source.TransportFault(err)
	}
	req.URL.RawQuery = strings.Trim(objects.EncodeQuery(query)+"&"+c.sas, "&")
	req.Header = header
	header.Set("User-Agent", "jobcache")
	header.Set("Accept-Encoding", "identity")
	header.Set("X-Ms-Version", APIVersion)
	header.Set("X-Ms-Date", time.Now().UTC().Format(http.TimeFormat))
	if c.sharedKey != nil {
		signSharedKey(req, c.name, c.sharedKey)
	}
	token, err := c.tokens.Authorize(req)
	if err != nil {
		return nil, err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, source.TransportFault(err)
	}
	if resp.StatusCode == http.StatusOK || resp.StatusCode == http.StatusPartialContent {
		return resp, nil
	}
	defer resp.Body.Close()
	return nil, c.explain(resp, key, token)
}
