// Package oci reads oci:// URIs: ORAS and ModelPack artifacts, and ModelCar images, in a container registry.
//
// A check finds the manifest (manifest.go), and turns its layers into blobs (artifact.go, or modelcar.go for an image).
// An agent reads those blobs by their digests, and never asks for a manifest.
package oci

import (
	"cmp"
	"context"
	"io"
	"maps"
	"net/http"
	"net/netip"
	"time"

	"oras.land/oras-go/v2/registry/remote/auth"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/pathfilter"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/spill"
)

const (
	// plainHTTPKey is the Secret's key that turns TLS off. There is no fallback to plain HTTP without it.
	plainHTTPKey = "OCI_PLAIN_HTTP"
	// requestTimeout bounds each request of a check.
	requestTimeout = 15 * time.Second
)

// repository is the source of one URI.
type repository struct {
	location
	// baseURL is that of the repository in the registry's API.
	baseURL    string
	client     *auth.Client
	credential auth.Credential
	hasSecret  bool

	filter          pathfilter.Filter
	previousVersion string
	cache           source.Cache
	spill           *spill.Dir
}

// New returns the source of oci://registry/repository[:tag][@digest][/path]. It uses the Secret's
// .dockerconfigjson, or username and password, or token; and its ca.crt and OCI_PLAIN_HTTP.
func New(config source.Config) (source.Source, error) {
	at, err := parse(config.URI)
	if err != nil {
		return nil, err
	}
	at.ref.Reference = cmp.Or(config.Pinned, at.ref.Reference)
	plainHTTP, err := config.Secret.Flag(plainHTTPKey, false)
	if err != nil {
		return nil, err
	}
	scheme := "https"
	if plainHTTP {
		scheme = "http"
	}
	credential, err := login(config.Secret, at.ref)
	if err != nil {
		return nil, err
	}
	client, err := config.Network.Client(config.Secret.Bytes("ca.crt"))
	if err != nil {
		return nil, err
	}
	baseURL := scheme + "://" + at.ref.Registry + "/v2/" + at.ref.Repository
	return &repository{
		location: at,
		baseURL:  baseURL,
		client: &auth.Client{
			Client:     client,
			Header:     http.Header{"User-Agent": {"jobcache"}},
			Credential: auth.StaticCredential(at.ref.Registry, credential),
			Cache:      auth.NewCache(),
			// The Network already decides which addresses may be dialled, the token server's too.
			BlockedRealmPrefixes: []netip.Prefix{},
		},
		credential:      credential,
		hasSecret:       config.Secret != nil,
		filter:          config.Filter,
		previousVersion: config.PreviousVersion,
		cache:           source.NewCache(config, baseURL),
		spill:           config.Spill,
	}, nil
}

// request returns a successful response. It does not use oras-go's Repository, because that cannot read
// a range of a given length, and hides Retry-After.
func (r *repository) request(ctx context.Context, method, path string, header http.Header) (*http.Response, error) {
	req, err := http.NewRequestWithContext(auth.AppendRepositoryScope(ctx, r.ref, auth.ActionPull), method, r.baseURL+path, nil)
	if err != nil {
		return nil, source.TransportFault(err)
	}
	maps.Copy(req.Header, header)
	req.Header.Set("Accept-Encoding", "identity")
	resp, err := r.client.Do(req)
	if err != nil {
		return nil, r.explainError(err)
	}
	if resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusPartialContent {
		defer resp.Body.Close()
		return nil, r.explainResponse(resp, req.URL)
	}
	return resp, nil
}

// Open reads by digest, which is the blob's Version, so no later push changes what it gets.
func (r *repository) Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	span, header := source.Range{Size: blob.Size, Offset: offset, Length: length}, http.Header{}
	if value := span.Header(); value != "" {
		header.Set("Range", value)
	}
	resp, err := r.request(ctx, http.MethodGet, "/blobs/"+blob.Version, header) //nolint:bodyclose // The caller closes what Body returns.
	if err != nil {
		return nil, source.GoneIsChanged(err)
	}
	return span.Body(resp)
}

func (r *repository) Close() error {
	r.client.Client.CloseIdleConnections()
	return nil
}
