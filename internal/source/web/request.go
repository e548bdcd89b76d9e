package web

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptrace"
	"net/url"
	"time"

	"golang.org/x/net/publicsuffix"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// maxRedirects is curl's limit.
	maxRedirects = 50
	// maxDrained is the longest unwanted body that is read to keep its connection.
	maxDrained = 4 << 10
	// curlUserAgent is for servers that admit only the download tools that they know.
	curlUserAgent = "curl/8.14.1"
)

// target is one step in a chain of redirects.
type target struct {
	url *url.URL
	// trusted is true until the chain leaves the URI's scheme, host and port. Credentials go only that far.
	trusted bool
	// cookies are the chain's own. They are nil before it starts.
	cookies http.CookieJar
	// redirects counts those that led here.
	redirects int
}

// request is one GET.
type request struct {
	to                 target
	byteRange, ifMatch string
	// curlHeaders sends only the headers that curl does.
	curlHeaders bool
}

// exchange records where a request went, and on which connection. It travels in the request's context.
type exchange struct {
	target target
	conn   net.Conn
}

type exchangeKey struct{}

func exchangeOf(resp *http.Response) *exchange {
	return resp.Request.Context().Value(exchangeKey{}).(*exchange)
}

func targetOf(resp *http.Response) target { return exchangeOf(resp).target }

// get follows redirects to the end. The response may have any status.
func (f *httpSource) get(ctx context.Context, r request) (*http.Response, error) {
	for pause := firstBusyPause; ; pause *= 2 {
		counted := f.requests.begin()
		resp, err := f.follow(ctx, r)
		if err != nil {
			counted.end(false)
			return nil, err
		}
		if resp.StatusCode < http.StatusMultipleChoices {
			resp.Body = &notifyingBody{ReadCloser: resp.Body, closed: func() { counted.end(false) }}
			return resp, nil
		}
		busy := mayMeanBusy(resp)
		switch overlapped := counted.end(busy); {
		case !busy, overlapped && isOverloadStatus(resp.StatusCode):
			return resp, nil
		case overlapped:
			discard(resp)
			return nil, &rejection{error: fault.New(fault.SourceUnavailable,
				"%s answered %d while it had another of our requests: let it accept more connections",
				resp.Request.URL.Host, resp.StatusCode)}
		case pause > hangUpDelay || !counted.followedClosely:
			return resp, nil
		}
		discard(resp)
		sleep(ctx, pause)
	}
}

func (f *httpSource) follow(ctx context.Context, r request) (*http.Response, error) {
	for {
		resp, err := f.send(ctx, r)
		if err != nil || !isRedirect(resp) {
			return resp, err
		}
		if r.to, err = nextTarget(resp); err != nil {
			return nil, err
		}
	}
}

func isRedirect(resp *http.Response) bool {
	return resp.StatusCode/100 == 3 && resp.Header.Get("Location") != ""
}

// nextTarget closes a redirect, and returns where it leads.
func nextTarget(resp *http.Response) (target, error) {
	if resp.ContentLength > 0 && resp.ContentLength <= maxDrained {
		_, _ = io.Copy(io.Discard, resp.Body)
	}
	_ = resp.Body.Close()

	from := targetOf(resp)
	if from.redirects == maxRedirects {
		return target{}, &rejection{error: fault.New(fault.SourceUnavailable,
			"%s redirected more than %d times: check the URI, and whether it needs a login", from.url.Host, maxRedirects)}
	}
	next, err := source.ResolveLocation(from.url, resp.Header.Get("Location"))
	if err != nil {
		return target{}, err
	}
	if next.Scheme != "http" && next.Scheme != "https" {
		return target{}, fault.New(fault.InvalidSpec,
			"%s redirected to a URL of the scheme %.20q: use an http or https URI of the file itself",
			from.url.Host, next.Scheme)
	}
	trusted := from.trusted && source.SameOrigin(from.url, next)
	return target{url: next, trusted: trusted, cookies: from.cookies, redirects: from.redirects + 1}, nil
}

// send makes one request. It does without http.Client, which refuses some redirects that curl follows.
func (f *httpSource) send(ctx context.Context, r request) (*http.Response, error) {
	if r.to.cookies == nil {
		r.to.cookies, _ = cookiejar.New(&cookiejar.Options{PublicSuffixList: publicsuffix.List}) // It never fails.
	}
	sent := &exchange{target: r.to}
	traced := httptrace.WithClientTrace(context.WithValue(ctx, exchangeKey{}, sent), &httptrace.ClientTrace{
		GotConn: func(got httptrace.GotConnInfo) {
			sent.conn = got.Conn
			source.RequestSent(ctx, r.to.url.Host)
		},
	})
	stop := f.closeIdleWhileQueued()
	resp, err := f.transport.RoundTrip(f.build(r).WithContext(traced))
	stop()
	if err != nil {
		err = source.TransportFault(&url.Error{Op: "Get", URL: source.Redact(r.to.url), Err: err})
		if sent.conn != nil {
			err = &rejection{error: err}
		}
		return nil, err
	}
	r.to.cookies.SetCookies(r.to.url, resp.Cookies())
	if resp.StatusCode == http.StatusNonAuthoritativeInfo { // This is a 200 that has passed through a proxy.
		resp.StatusCode = http.StatusOK
	}
	return resp, nil
}

func (f *httpSource) build(r request) *http.Request {
	address := *r.to.url
	req := &http.Request{Method: http.MethodGet, URL: &address, Header: http.Header{"Accept": {"*/*"}}}
	if r.curlHeaders {
		req.URL = address.ResolveReference(&address) // As curl does, this removes . and .. from the path.
		req.Header.Set("User-Agent", curlUserAgent)
	} else {
		req.Header.Set("User-Agent", "jobcache")
		req.Header.Set("Accept-Encoding", "identity")
	}
	if r.byteRange != "" {
		req.Header.Set("Range", r.byteRange)
	}
	if r.ifMatch != "" {
		req.Header.Set("If-Match", r.ifMatch)
	}
	if r.to.trusted {
		f.credentials.addTo(req)
	}
	if user := address.User; user != nil { // It is from a Location.
		password, _ := user.Password()
		req.SetBasicAuth(user.Username(), password)
	}
	for _, cookie := range r.to.cookies.Cookies(r.to.url) {
		req.AddCookie(cookie)
	}
	return req
}

// discard closes a response with its connection. Many balancers choose a replica once for each connection,
// and a server that limits connections counts an idle one too.
func discard(resp *http.Response) {
	if conn := exchangeOf(resp).conn; conn != nil {
		_ = conn.Close()
	}
	_ = resp.Body.Close()
}

// statusError explains a response whose status is not the one wanted.
func (f *httpSource) statusError(resp *http.Response) error {
	status, refused := resp.StatusCode, source.StatusFault(resp)
	var err error = refused
	switch {
	case refused.Reason == fault.SourceChanged: // It is reported only if a request with no condition gets it too.
		err = fault.New(fault.SourceUnavailable, "%s answered %d %s: check the server, and any proxy before it",
			resp.Request.URL.Host, status, http.StatusText(status))
	case refused.Reason == fault.AccessDenied && f.credentials.unusedSecret:
		err = fmt.Errorf("%w; the Secret has none of the keys token, username, password, headers and query", err)
	case refused.Reason == fault.AccessDenied && f.credentials.header.Get("Authorization") != "" && !targetOf(resp).trusted:
		err = fmt.Errorf("%w; credentials do not follow a redirect to another host, port or scheme, "+
			"so if this one needs them, name it in the URI", err)
	}
	switch {
	case refused.RetryAfter > 0, isFailedLogin(resp):
		return err
	case isOverloadStatus(status):
		return &overloadError{err}
	}
	return &rejection{error: err, ofRange: status == http.StatusRequestedRangeNotSatisfiable}
}

func sleep(ctx context.Context, duration time.Duration) {
	select {
	case <-time.After(duration):
	case <-ctx.Done():
	}
}
