// Package oci reads oci:// URIs: ORAS and ModelPack artifacts in a container registry.
package oci

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/netip"
	"strings"

	"oras.land/oras-go/v2/registry/remote/auth"
	"oras.land/oras-go/v2/registry/remote/errcode"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/spill"
)

// plainHTTPKey is the Secret's key that turns TLS off. Nothing else does.
const plainHTTPKey = "OCI_PLAIN_HTTP"

type artifact struct {
	location
	client *auth.Client
	// base is the repository's URL.
	base       string
	credential auth.Credential
	private    bool
	spill      *spill.Dir
}

// New returns the source of oci://registry/repository[:tag][@digest][/path]. It uses the Secret's
// .dockerconfigjson, or username and password, or token; and its ca.crt and OCI_PLAIN_HTTP.
func New(config source.Config) (source.Source, error) {
	at, err := parse(config.URI)
	if err != nil {
		return nil, err
	}
	at.ref.Reference = cmp.Or(config.Pinned, at.ref.Reference)
	plain, err := config.Secret.Flag(plainHTTPKey, false)
	if err != nil {
		return nil, err
	}
	scheme := "https"
	if plain {
		scheme = "http"
	}
	a := &artifact{location: at, private: config.Secret != nil, base: scheme + "://" + at.ref.Registry + "/v2/" + at.ref.Repository}
	a.spill = config.Spill
	if a.credential, err = login(config.Secret, at.ref); err != nil {
		return nil, err
	}
	client, err := config.Network.Client(config.Secret["ca.crt"])
	if err != nil {
		return nil, err
	}
	a.client = &auth.Client{
		Client:     client,
		Header:     http.Header{"User-Agent": {"jobcache"}},
		Credential: auth.StaticCredential(at.ref.Registry, a.credential),
		Cache:      auth.NewCache(),
		// The Network's guard judges the token server as it does every other address.
		BlockedRealmPrefixes: []netip.Prefix{},
	}
	return a, nil
}

// get returns a successful response. It goes round oras-go's Repository, which reads no ranges of a stated length and hides Retry-After.
func (a *artifact) get(ctx context.Context, path string, header http.Header) (*http.Response, error) {
	req, err := http.NewRequestWithContext(auth.AppendRepositoryScope(ctx, a.ref, auth.ActionPull), http.MethodGet, a.base+path, nil)
	if err != nil {
		return nil, source.TransportFault(err)
	}
	maps.Copy(req.Header, header)
	req.Header.Set("Accept-Encoding", "identity")
	resp, err := a.client.Do(req)
	if refused, ok := errors.AsType[*errcode.ErrorResponse](err); ok { // By the token server.
		return nil, a.explain(&http.Response{StatusCode: refused.StatusCode, Request: &http.Request{URL: refused.URL}})
	}
	switch {
	case errors.Is(err, auth.ErrBasicCredentialNotFound):
		return nil, a.denied()
	case errors.Is(err, http.ErrSchemeMismatch):
		return nil, fault.New(fault.InvalidSpec, "%s speaks plain HTTP: if that is meant, give the item a Secret with %s set to true", a.ref.Registry, plainHTTPKey)
	case err != nil && strings.Contains(err.Error(), "missing username or password"): // oras-go has no sentinel for it.
		return nil, fault.New(fault.AccessDenied, "%s takes no bare token: give the Secret both a username and a password", a.ref.Registry)
	case err != nil:
		return nil, source.TransportFault(err)
	case resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusPartialContent:
		_ = resp.Body.Close()
		return nil, a.explain(resp)
	}
	return resp, nil
}

func (a *artifact) explain(resp *http.Response) error {
	if resp.StatusCode == http.StatusUnauthorized || resp.StatusCode == http.StatusForbidden {
		return a.denied()
	}
	return source.StatusFault(resp)
}

func (a *artifact) denied() error {
	remedy := "check the Secret's login, and that it may pull"
	switch {
	case !a.private:
		remedy = "give the item a pull secret in secretRef"
	case a.credential == auth.EmptyCredential:
		remedy = "add a login for this registry to the Secret, which has none"
	}
	return fault.New(fault.AccessDenied, "%s denied access to %s: %s; check the name too, as many registries say this of a missing repository", a.ref.Registry, a.ref.Repository, remedy)
}

// Open reads by digest, which is the blob's Version, so no later push changes what it gets.
func (a *artifact) Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	span, header := source.Range{Size: blob.Size, Offset: offset, Length: length}, http.Header{}
	if value := span.Header(); value != "" {
		header.Set("Range", value)
	}
	resp, err := a.get(ctx, "/blobs/"+blob.Version, header) //nolint:bodyclose // The caller closes what Body returns.
	if err != nil {
		return nil, source.GoneIsChanged(err)
	}
	return span.Body(resp)
}

func (a *artifact) Close() error {
	a.client.Client.CloseIdleConnections()
	return nil
}
