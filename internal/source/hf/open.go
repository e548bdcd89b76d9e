package hf

import (
	"context"
	"io"
	"net/http"
	"sync"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
)

// maxLinks is more files than are read by range at one time.
const maxLinks = 1024

// links remembers where the Hub last sent each file's reader. The Hub limits how often it is asked, and its CDN does not.
type links struct {
	mu     sync.Mutex
	byFile map[string]*link
}

type link struct {
	// turn is held to use address, and by the one reader that asks the Hub for a new one.
	turn    chan struct{}
	address string
}

func (l *links) of(file string) *link {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byFile[file] == nil {
		if l.byFile == nil || len(l.byFile) == maxLinks {
			l.byFile = map[string]*link{}
		}
		l.byFile[file] = &link{turn: make(chan struct{}, 1)}
	}
	return l.byFile[file]
}

func (r *repository) Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	span := source.Range{Size: blob.Size, Offset: offset, Length: length}
	resp, err := r.download(ctx, blob, span.Header())
	if err != nil {
		return nil, err
	}
	if err := r.check(resp, blob); err != nil {
		_ = resp.Body.Close()
		return nil, err
	}
	return span.Body(resp)
}

func (r *repository) check(resp *http.Response, blob content.Blob) error {
	if resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusPartialContent {
		return source.GoneIsChanged(r.explain(resp))
	}
	if commit := headerOnTheWay(resp, "X-Repo-Commit"); commit != "" && commit != blob.Version {
		return source.Changed("%s served another commit than %s", r.endpoint.Host, blob.Version)
	}
	return nil
}

func (r *repository) download(ctx context.Context, blob content.Blob, byteRange string) (*http.Response, error) {
	file := r.fileURL(blob.Version, blob.Path)
	if byteRange == "" {
		return r.send(ctx, http.MethodGet, file, "")
	}
	known, expired := r.links.of(file), ""
	for {
		select {
		case known.turn <- struct{}{}:
		case <-ctx.Done():
			return nil, source.TransportFault(ctx.Err())
		}
		address := known.address
		if address == "" || address == expired {
			return r.renew(ctx, known, blob, byteRange)
		}
		<-known.turn
		resp, err := r.send(ctx, http.MethodGet, address, byteRange)
		if err != nil || address == file || !mayHaveExpired(resp) {
			return resp, err
		}
		_ = resp.Body.Close()
		expired = address
	}
}

// renew reads through the Hub, notes where that led, and gives up the turn.
func (r *repository) renew(ctx context.Context, known *link, blob content.Blob, byteRange string) (*http.Response, error) {
	defer func() { <-known.turn }()
	known.address = ""
	resp, err := r.send(ctx, http.MethodGet, r.fileURL(blob.Version, blob.Path), byteRange)
	if err == nil && r.check(resp, blob) == nil {
		known.address = resp.Request.URL.String()
	}
	return resp, err
}

// mayHaveExpired allows for CDNs that refuse an old signature with 400, 401, 403, 404 or 410.
func mayHaveExpired(resp *http.Response) bool {
	return resp.StatusCode/100 == 4 && resp.StatusCode != http.StatusTooManyRequests
}
