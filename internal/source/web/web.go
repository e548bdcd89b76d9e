// Package web reads files over HTTP and HTTPS.
//
// Resolve (resolve.go) asks for the file's first byte, and pins its size and its validators, which are the ETag and
// Last-Modified. Open (open.go) reads a range, and compares each response with that pin. Both send their requests
// through withFallback (fallback.go), which repeats a refused request in the form that curl would send.
package web

import (
	"net/http"
	"sync/atomic"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// httpSource is the source of one URI.
type httpSource struct {
	transport   *http.Transport
	origin      target
	credentials credentials

	expected    source.Expected
	previous    *content.Blob
	confirmSize bool

	// The rest is what has been learnt about the server.
	search   replicaSearch
	links    linkCache
	requests requestCounter
	ranges   rangeHistory
	// needsCurlHeaders is set while the server answers only requests that have curl's headers.
	needsCurlHeaders atomic.Bool
	// rangesVerified is set once the server has shown that its ranges start at the right offset.
	rangesVerified atomic.Bool
	// mislabelled is set once a response has had HTML's Content-Type without being a web page.
	mislabelled atomic.Bool
}

// New returns the source of an http or https URI. It sends the credentials of the Secret and of the URI's user info,
// and also trusts the Secret's ca.crt.
func New(config source.Config) (source.Source, error) {
	uri := *config.URI
	if uri.Hostname() == "" {
		return nil, fault.New(fault.InvalidSpec, "the URI has no host: write it like %s://example.org/data.bin", uri.Scheme)
	}
	credentials, err := credentialsOf(config.Secret, uri.User)
	if err != nil {
		return nil, err
	}
	transport, err := config.Network.Transport(config.Secret.Bytes("ca.crt"))
	if err != nil {
		return nil, err
	}
	transport.ResponseHeaderTimeout = 0 // A server may build the file first. The caller's context bounds the wait.
	uri.User = nil
	return &httpSource{
		transport:   transport,
		origin:      target{url: &uri, trusted: true},
		credentials: credentials,
		expected:    config.Expected,
		previous:    config.Previous,
		confirmSize: config.ConfirmSize,
	}, nil
}

func (f *httpSource) Close() error {
	f.transport.CloseIdleConnections()
	return nil
}
