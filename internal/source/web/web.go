// Package web reads files over HTTP and HTTPS.
package web

import (
	"context"
	"encoding/base64"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"

	"golang.org/x/net/http/httpguts"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// replicaTries is how many connections Open tries when a server's replicas seem to differ only in their ETag.
const replicaTries = 10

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

func (f *file) get(ctx context.Context, to target, byteRange string) (*http.Response, error) {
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

func (f *file) openAt(ctx context.Context, to target, blob content.Blob, want source.Range) (io.ReadCloser, error) {
	body, err := f.openReplica(ctx, to, blob, want, want.Header())
	// The pin came from a ranged response, and some servers label a whole one differently.
	if want.Header() == "" && blob.Size > 0 && errors.Is(err, errOtherLabel) {
		if body, rangedErr := f.openReplica(ctx, to, blob, want, "bytes=0-"); rangedErr == nil {
			return body, nil
		}
	}
	return body, err
}

// errOtherLabel marks a response of the pinned size whose validators are not the pinned ones.
var errOtherLabel = errors.New("its ETag or Last-Modified differs")

// openReplica never accepts another ETag, but looks for a replica that has the pinned one.
func (f *file) openReplica(ctx context.Context, to target, blob content.Blob, want source.Range, byteRange string) (io.ReadCloser, error) {
	for try := 1; ; try++ {
		resp, err := f.get(ctx, to, byteRange) //nolint:bodyclose // want.Body takes it over.
		if err != nil {
			return nil, err
		}
		body, err := want.Body(resp)
		if err != nil {
			return nil, err
		}
		got := validatorsOf(resp.Header)
		if got.match(blob) {
			if resp.Request.Response != nil {
				f.redirected.Store(&target{url: resp.Request.URL, authorization: resp.Request.Header.Get("Authorization")})
			}
			return body, nil
		}
		_ = body.Close()
		switch {
		case got == validators{} && byteRange != "":
			return nil, source.ErrNoRanges // Parts with no label cannot be joined.
		case got.modified == 0 || got.modified != blob.ModTime:
			return nil, source.Changed("%w", errOtherLabel)
		case try == replicaTries:
			return nil, source.Changed("%w; if the server has replicas, they must agree on the ETag", errOtherLabel)
		}
	}
}

func (f *file) Close() error {
	f.client.CloseIdleConnections()
	return nil
}
