package web

import (
	"context"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/jobcache/jobcache/internal/content"
)

// A redirect may choose a file, as "latest" does, or only grant access to one, as a signed or one-use link does.
// Two files can have one size and time, and so the same validators. So a pin also records where the redirect led,
// leaving out what is new in each link. The host does not count, as mirrors take turns.

var (
	// signingParameter matches a parameter that is part of a signature: by its name, or by a Unix time as its value.
	signingParameter = regexp.MustCompile(
		`(?i)^[^=]*(sig|token|expir|auth|hmac|jwt|nonce|session|ticket|policy|credential)|[=~-]1\d{9}(\d{3})?\b`)
	// opaqueParameter has a value as long as a signature's, and no file name's dot.
	opaqueParameter = regexp.MustCompile(`=[^.]{16,}$`)
)

// selector returns the parameters of a link's query that may choose the file, such as "version=2".
func selector(link *url.URL) []string {
	parameters := strings.FieldsFunc(link.RawQuery, func(r rune) bool { return r == '&' })
	if slices.ContainsFunc(parameters, signingParameter.MatchString) {
		parameters = slices.DeleteFunc(parameters, func(parameter string) bool {
			return signingParameter.MatchString(parameter) || opaqueParameter.MatchString(parameter) ||
				isoTime.MatchString(parameter)
		})
	}
	slices.Sort(parameters)
	return parameters
}

// isoTime matches a parameter that holds a time of day, as a signature's start and end do.
var isoTime = regexp.MustCompile(`\dT\d\d`)

// pathKey and fileKey are the two forms of a Blob's Target. Revisions store them, so they must not change.
func pathKey(link *url.URL) content.Key { return content.KeyOf(link.Path) }

func fileKey(link *url.URL) content.Key {
	return content.KeyOf(append([]string{link.Path}, selector(link)...)...)
}

func leadsToPinned(reached target, blob content.Blob) bool {
	return blob.Target == "" || blob.Target == fileKey(reached.url) || blob.Target == pathKey(reached.url)
}

// stableTarget follows the redirects a second time, to learn which part of the link stays the same. It returns the
// key of that part, or "" if even the path is new each time.
func (f *httpSource) stableTarget(ctx context.Context, reached target) (content.Key, error) {
	if f.previous != nil && f.previous.Target == fileKey(reached.url) {
		return f.previous.Target, nil
	}
	// This stops short of the file, which the server might have to build again.
	again := request{to: f.origin, curlHeaders: f.needsCurlHeaders.Load()}
	for again.to.redirects < reached.redirects {
		resp, err := f.send(ctx, again)
		if err != nil {
			return "", err
		}
		if !isRedirect(resp) {
			discard(resp)
			if resp.StatusCode/100 != 2 {
				return "", f.statusError(resp)
			}
			break
		}
		if again.to, err = nextTarget(resp); err != nil {
			return "", err
		}
	}
	switch {
	case fileKey(again.to.url) == fileKey(reached.url):
		return fileKey(reached.url), nil
	case again.to.url.Path == reached.url.Path:
		return pathKey(reached.url), nil
	}
	return "", nil
}

// linkCache remembers where the URI led, to spare each range the chain of redirects.
type linkCache struct {
	mu      sync.Mutex
	current *cachedLink
	// last is the fileKey of where the URI led last time.
	last content.Key
	// oneUse is set once a link has failed its second request.
	oneUse bool
}

type cachedLink struct {
	target
	worked atomic.Bool
}

// reusable returns nil if the request should go to the URI.
func (l *linkCache) reusable() *cachedLink {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.current
}

// found notes where the URI has led. A link that is new each time may be for one use, and is not kept.
func (l *linkCache) found(reached target, blob content.Blob) {
	if reached.redirects == 0 {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	key := fileKey(reached.url)
	if !l.oneUse && (key == blob.Target || key == l.last) {
		l.current = &cachedLink{target: reached}
	}
	l.last = key
}

// mayReuse reports whether a link that led to another version is worth a second request.
func (l *linkCache) mayReuse(reached target) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	last := l.last
	l.last = fileKey(reached.url)
	return !l.oneUse && l.last == last
}

// failed forgets a link. If it had worked before, its signature has only expired.
func (l *linkCache) failed(link *cachedLink) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.oneUse = l.oneUse || !link.worked.Load()
	if l.oneUse || l.current == link {
		l.current = nil
	}
}
