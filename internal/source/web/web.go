// Package web reads files over HTTP and HTTPS.
package web

import (
	"context"
	"encoding/base64"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"

	"golang.org/x/net/http/httpguts"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

var errOtherValidators = source.Changed("its ETag or Last-Modified differs; if only its servers disagree on those, set the item's sha256")

// target is where a request goes, with the credential that may go there.
type target struct {
	url           *url.URL
	authorization string
}

type file struct {
	client  *http.Client
	origin  target
	private bool
	// unusedSecret is true if the item has a Secret, but none of the keys that log in.
	unusedSecret bool
	// redirected is where origin last led. It spares each range the chain of redirects.
	redirected atomic.Pointer[target]

	expected source.Expected
	previous *content.Blob
	search   search
	// mislabelled is set once a response has been labelled as HTML and was not.
	mislabelled atomic.Bool
}

// New returns the source of an http or https URI. It logs in with the Secret's token, else its username
// and password, else the URI's user info, and also trusts the Secret's ca.crt.
func New(config source.Config) (source.Source, error) {
	uri := *config.URI
	if uri.Hostname() == "" {
		return nil, fault.New(fault.InvalidSpec, "the URI has no host: write it like %s://example.org/data.bin", uri.Scheme)
	}
	if uri.RawQuery == "" && (uri.Path == "" || strings.HasSuffix(uri.EscapedPath(), "/")) {
		return nil, fault.New(fault.InvalidSpec, "the URI names a directory, and HTTP cannot list one: name each file, or an archive of them")
	}
	authorization, err := login(config.Secret, uri.User)
	if err != nil {
		return nil, err
	}
	client, err := config.Network.Client(config.Secret["ca.crt"])
	if err != nil {
		return nil, err
	}
	private := config.Secret != nil || uri.User != nil || uri.RawQuery != ""
	uri.User = nil
	return &file{
		client:       client,
		origin:       target{url: &uri, authorization: authorization},
		private:      private,
		unusedSecret: config.Secret != nil && authorization == "",
		expected:     config.Expected,
		previous:     config.Previous,
	}, nil
}

func login(secret source.Secret, user *url.Userinfo) (string, error) {
	if token := secret.Text("token"); token != "" {
		if !httpguts.ValidHeaderFieldValue(token) {
			return "", fault.New(fault.InvalidSpec, "the Secret's token holds a line break or another control character: write it on one line")
		}
		return "Bearer " + strings.TrimPrefix(token, "Bearer "), nil
	}
	username, password := secret.Text("username"), secret.Text("password")
	if username == "" {
		username = user.Username()
	}
	if password == "" {
		password, _ = user.Password()
	}
	if username == "" && password == "" {
		return "", nil
	}
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(username+":"+password)), nil
}

func (f *file) get(ctx context.Context, to target, byteRange, ifMatch string) (*http.Response, error) {
	req := &http.Request{Method: http.MethodGet, URL: to.url, Header: http.Header{
		"Accept":          {"*/*"},
		"Accept-Encoding": {"identity"},
		"User-Agent":      {"jobcache"},
	}}
	if to.authorization != "" {
		req.Header.Set("Authorization", to.authorization)
	}
	if byteRange != "" {
		req.Header.Set("Range", byteRange)
	}
	if ifMatch != "" {
		req.Header.Set("If-Match", ifMatch)
	}
	resp, err := f.client.Do(req.WithContext(ctx))
	return resp, source.TransportFault(err)
}

// Open compares each response with the pin itself, as servers ignore If-Match or misjudge it.
func (f *file) Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	want := source.Range{Size: blob.Size, Offset: offset, Length: length}
	if to := f.redirected.Load(); to != nil && blob.Version != "" {
		body, err := f.openAt(ctx, *to, blob, want)
		if err == nil || errors.Is(err, source.ErrNoRanges) {
			return body, err
		}
		f.redirected.CompareAndSwap(to, nil) // Its signature may have expired.
		if fault.ReasonOf(err) == fault.SourceUnavailable {
			return nil, err
		}
	}
	return f.openAt(ctx, f.origin, blob, want)
}

// openAt never accepts another version, but looks for a replica that has the pinned one.
func (f *file) openAt(ctx context.Context, to target, blob content.Blob, want source.Range) (io.ReadCloser, error) {
	byteRange, ifMatch := want.Header(), ""
	for {
		var used connection
		resp, err := f.get(used.watch(ctx), to, byteRange, ifMatch)
		if err != nil {
			return nil, err
		}
		body, err := f.accept(ctx, resp, blob, want)
		if err == nil {
			if reached := targetOf(resp); reached.url != f.origin.url {
				f.redirected.Store(&reached)
			}
			return f.search.hit(body), nil
		}
		gone := resp.StatusCode == http.StatusNotFound || resp.StatusCode == http.StatusGone
		if fault.ReasonOf(err) != fault.SourceChanged || gone {
			return nil, err
		}
		used.drop()
		if err := f.search.miss(validatorsOf(resp.Header), err); err != nil {
			return nil, err
		}
		to, ifMatch = f.nextTarget(targetOf(resp)), ""
		// The pin came from a ranged response, and some servers label a whole one differently.
		if byteRange == "" && blob.Size > 0 {
			byteRange = "bytes=0-"
		}
		// This spares the other replicas sending a body. Some tries go without, in case the right one misjudges it.
		if f.search.replicated.Load() && !f.expected.Checksummed && strings.HasPrefix(blob.Version, `"`) && rand.N(4) != 0 {
			ifMatch = blob.Version
		}
	}
}

// accept returns the wanted bytes of a response if they are the blob's, and else closes it.
func (f *file) accept(ctx context.Context, resp *http.Response, blob content.Blob, want source.Range) (io.ReadCloser, error) {
	if err := f.checkNotPage(ctx, resp, blob.Size); err != nil {
		_ = resp.Body.Close()
		return nil, err
	}
	body, err := want.Body(resp)
	got := validatorsOf(resp.Header)
	if resp.StatusCode == http.StatusPreconditionFailed {
		return nil, errOtherValidators
	}
	if err != nil || f.expected.Checksummed || got.match(blob) {
		return body, err
	}
	_ = body.Close()
	if got == (validators{}) && want.Header() != "" {
		return nil, source.ErrNoRanges // Parts with no label cannot be joined.
	}
	return nil, errOtherValidators
}

func (f *file) Close() error {
	f.client.CloseIdleConnections()
	return nil
}
