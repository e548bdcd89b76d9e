package hf

import (
	"context"
	"io"
	"net/http"
	"strings"
	"sync"

	"golang.org/x/sync/semaphore"
	"k8s.io/utils/lru"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
)

// maxLinks is more files than are read at one time.
const maxLinks = 1024

// links has the CDN's signed URL for each large file that is being read. The Hub limits how often it is asked,
// and its CDN does not, so all ranges of a file share one link.
type links struct {
	mu     sync.Mutex
	byFile *lru.Cache
}

type link struct {
	// lock guards address. Readers wait on it while one of them asks the Hub.
	lock    *semaphore.Weighted
	address string
}

func (l *links) of(fileURL string) *link {
	l.mu.Lock()
	defer l.mu.Unlock()
	if known, ok := l.byFile.Get(fileURL); ok {
		return known.(*link)
	}
	added := &link{lock: semaphore.NewWeighted(1)}
	l.byFile.Add(fileURL, added)
	return added
}

// Open reads from the commit that is the blob's Version, so no later commit changes what it gets.
func (r *repository) Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	span := source.Range{Size: blob.Size, Offset: offset, Length: length}
	resp, err := r.download(ctx, blob, span.Header())
	if err != nil {
		return nil, err
	}
	if err := r.checkResponse(resp, blob); err != nil {
		_ = resp.Body.Close()
		return nil, err
	}
	return span.Body(resp)
}

func (r *repository) checkResponse(resp *http.Response, blob content.Blob) error {
	if resp.StatusCode >= http.StatusBadRequest {
		return source.GoneIsChanged(r.explain(resp))
	}
	if commit := headerAlongRedirects(resp, commitHeader); commit != "" && commit != blob.Version {
		return source.Changed("%s served another commit than %s", r.endpoint.Host, blob.Version)
	}
	return nil
}

// download sends the GET for one range, through the file's link if it has one.
func (r *repository) download(ctx context.Context, blob content.Blob, byteRange string) (*http.Response, error) {
	fileURL := r.fileURL(blob.Version, blob.Path)
	if strings.HasPrefix(blob.Digest, gitDigestPrefix) { // The Hub itself serves what is not in LFS.
		return r.send(ctx, http.MethodGet, fileURL, byteRange)
	}
	if byteRange == "" && blob.Size > 0 {
		byteRange = "bytes=0-" // The CDN is reported to refuse a very large file to a request with no range.
	}
	var refused string
	for {
		address, isNew, err := r.currentLink(ctx, blob, refused)
		if err != nil {
			return nil, err
		}
		resp, err := r.send(ctx, http.MethodGet, address, byteRange)
		if err != nil || address == fileURL || !mayHaveExpired(resp) {
			return resp, err
		}
		_ = resp.Body.Close()
		if isNew || refused != "" { // A mirror may sign its link for HEAD alone. It can still redirect each GET.
			return r.send(ctx, http.MethodGet, fileURL, byteRange)
		}
		refused = address
	}
}

// currentLink returns a file's link. It asks the Hub if there is none yet, or if that is the one that was refused.
// It asks with HEAD and no Range, because the Hub signs a link for only the range that asked for it.
func (r *repository) currentLink(ctx context.Context, blob content.Blob, refused string) (address string, isNew bool, err error) {
	fileURL := r.fileURL(blob.Version, blob.Path)
	known := r.links.of(fileURL)
	if err := known.lock.Acquire(ctx, 1); err != nil {
		return "", false, source.TransportFault(err)
	}
	defer known.lock.Release(1)
	if known.address != "" && known.address != refused {
		return known.address, false, nil
	}
	resp, err := r.send(ctx, http.MethodHead, fileURL, "")
	if err != nil {
		return "", false, err
	}
	defer resp.Body.Close()
	if err := r.checkResponse(resp, blob); err != nil {
		return "", false, err
	}
	known.address = resp.Request.URL.String()
	if location, err := resp.Location(); err == nil {
		known.address = location.String()
	}
	return known.address, true, nil
}

// mayHaveExpired allows for CDNs that refuse an old signature with 400, 401, 403, 404 or 410.
func mayHaveExpired(resp *http.Response) bool {
	return resp.StatusCode/100 == 4 && resp.StatusCode != http.StatusTooManyRequests
}
