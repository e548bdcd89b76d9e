// Package web reads files over HTTP and HTTPS.
package web

import (
	"net/http"
	"sync/atomic"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

type file struct {
	transport   *http.Transport
	origin      target
	credentials credentials
	private     bool

	expected    source.Expected
	previous    *content.Blob
	confirmSize bool

	// The rest is what has been learnt about the server.
	search search
	links  links
	load   load
	ranges rangeHistory
	// wantsPlain is set while it answers only requests with curl's headers.
	wantsPlain atomic.Bool
	// rangesProven is set once it has shown that a part with no Content-Length is the part asked for.
	rangesProven atomic.Bool
	// mislabelled is set once a response has been labelled as HTML and was not.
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
	private := config.Secret != nil || uri.User != nil || uri.RawQuery != ""
	uri.User = nil
	return &file{
		transport:   transport,
		origin:      target{url: &uri, trusted: true},
		credentials: credentials,
		private:     private,
		expected:    config.Expected,
		previous:    config.Previous,
		confirmSize: config.ConfirmSize,
	}, nil
}

func (f *file) Close() error {
	f.transport.CloseIdleConnections()
	return nil
}
