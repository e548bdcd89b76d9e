// Package hf reads hf:// URIs from the Hugging Face Hub, or from a mirror of it.
package hf

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"path"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/spill"
)

type repository struct {
	location
	client   *http.Client
	endpoint *url.URL
	token    string
	private  bool
	links    links
	spill    *spill.Dir
}

// New returns the source of hf://[models/|datasets/|spaces/]owner/repo[@revision|:revision][/path].
// It uses the Secret's HF_TOKEN, HF_ENDPOINT and ca.crt.
func New(config source.Config) (source.Source, error) {
	at, err := parse(config.URI)
	if err != nil {
		return nil, err
	}
	at.revision = cmp.Or(config.Pinned, at.revision)
	repo := &repository{location: at, private: config.Secret != nil, token: config.Secret.Text("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "token")}
	repo.spill = config.Spill
	if !httpguts.ValidHeaderFieldValue(repo.token) {
		return nil, fault.New(fault.InvalidSpec, "the Secret's HF_TOKEN holds a line break or another control character: write it on one line")
	}
	if repo.endpoint, err = Endpoint(config.Secret); err != nil {
		return nil, err
	}
	if repo.client, err = config.Network.Client(config.Secret["ca.crt"]); err != nil {
		return nil, err
	}
	follow := repo.client.CheckRedirect
	repo.client.CheckRedirect = func(next *http.Request, via []*http.Request) error {
		// A redirect to the CDN says all that HEAD is for, and the CDN's own ETag is no digest.
		if next.Method == http.MethodHead && next.Response.Header.Get("X-Linked-Size") != "" {
			return http.ErrUseLastResponse
		}
		return follow(next, via)
	}
	return repo, nil
}

// Endpoint returns the Hub or mirror that a Secret leads to.
func Endpoint(secret source.Secret) (*url.URL, error) {
	raw := cmp.Or(secret.Text("HF_ENDPOINT"), "huggingface.co")
	if !strings.Contains(raw, "://") {
		raw = "https://" + raw
	}
	endpoint, err := url.Parse(strings.TrimRight(raw, "/"))
	if err != nil || endpoint.Hostname() == "" || endpoint.User != nil || endpoint.RawQuery != "" || endpoint.Scheme != "http" && endpoint.Scheme != "https" {
		return nil, fault.New(fault.InvalidSpec, "the Secret's HF_ENDPOINT is not a server's address: write it like https://hub.example.org")
	}
	return &url.URL{Scheme: endpoint.Scheme, Host: strings.ToLower(endpoint.Host), Path: endpoint.Path, RawPath: endpoint.RawPath}, nil
}

func (r *repository) apiURL(call string) string {
	return r.endpoint.String() + "/api/" + r.kind + "/" + r.repo + "/" + call
}

// fileURL is the address of a blob, whose path is relative to the URI's.
func (r *repository) fileURL(revision, blobPath string) string {
	repo := r.repo
	if r.kind != "models" {
		repo = r.kind + "/" + repo
	}
	return r.endpoint.String() + "/" + repo + "/resolve/" + url.PathEscape(revision) + "/" + escapePath(path.Join(r.path, blobPath))
}

// send gives the token to the endpoint alone.
func (r *repository) send(ctx context.Context, method, address, byteRange string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		return nil, source.TransportFault(err)
	}
	req.Header = http.Header{"Accept-Encoding": {"identity"}, "User-Agent": {"jobcache"}}
	if r.token != "" && source.SameOrigin(req.URL, r.endpoint) {
		req.Header.Set("Authorization", "Bearer "+r.token)
	}
	if byteRange != "" {
		req.Header.Set("Range", byteRange)
	}
	resp, err := r.client.Do(req)
	return resp, source.TransportFault(err)
}

func (r *repository) Close() error {
	r.client.CloseIdleConnections()
	return nil
}
