// Package hf reads hf:// URIs from the Hugging Face Hub, or from a mirror of it.
package hf

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"path"
	"time"

	"k8s.io/utils/lru"

	"github.com/jobcache/jobcache/internal/pathfilter"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/spill"
)

// requestTimeout bounds each request of a check.
const requestTimeout = 15 * time.Second

// repository is the source of one URI.
type repository struct {
	location
	client   *http.Client
	endpoint *url.URL
	token    string

	filter         pathfilter.Filter
	previousCommit string
	cache          source.Cache
	spill          *spill.Dir
	links          links
}

// New returns the source of hf://[models/|datasets/|spaces/]owner/repo[@revision|:revision][/path].
// It uses the Secret's HF_TOKEN, HF_ENDPOINT and ca.crt.
func New(config source.Config) (source.Source, error) {
	at, err := parse(config.URI)
	if err != nil {
		return nil, err
	}
	at.revision = cmp.Or(config.Pinned, at.revision)
	token, err := config.Secret.HeaderValue("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "token")
	if err != nil {
		return nil, err
	}
	endpoint, err := Endpoint(config.Secret)
	if err != nil {
		return nil, err
	}
	client, err := config.Network.Client(config.Secret.Bytes("ca.crt"))
	if err != nil {
		return nil, err
	}
	follow := client.CheckRedirect
	client.CheckRedirect = func(next *http.Request, via []*http.Request) error {
		// The redirect to the CDN has all that a HEAD is sent for: the size, the digest and the link.
		if next.Method == http.MethodHead && next.Response.Header.Get("X-Linked-Size") != "" {
			return http.ErrUseLastResponse
		}
		return follow(next, via)
	}
	repo := &repository{
		location:       at,
		client:         client,
		endpoint:       endpoint,
		token:          token,
		filter:         config.Filter,
		previousCommit: config.PreviousVersion,
		spill:          config.Spill,
		links:          links{byFile: lru.New(maxLinks)},
	}
	repo.cache = source.NewCache(config, repo.origin())
	return repo, nil
}

// EndpointKey is the Secret's key that names a mirror.
const EndpointKey = "HF_ENDPOINT"

// Endpoint returns the Hub or mirror that a Secret leads to.
func Endpoint(secret source.Secret) (*url.URL, error) {
	return source.ParseEndpoint("the Secret's "+EndpointKey, cmp.Or(secret.Text(EndpointKey), "huggingface.co"), "https")
}

func (r *repository) apiURL(call string) string {
	return r.endpoint.String() + "/api/" + r.kind + "/" + r.repo + "/" + call
}

// origin names the file or directory at this endpoint, without a revision. Entries' keys are made from it.
func (r *repository) origin() string { return r.apiURL(escapePath(r.path)) }

// fileURL is the address of a blob, whose path is relative to the URI's.
func (r *repository) fileURL(revision, blobPath string) string {
	repo := r.repo
	if r.kind != "models" {
		repo = r.kind + "/" + repo
	}
	return r.endpoint.String() + "/" + repo + "/resolve/" + url.PathEscape(revision) + "/" + escapePath(path.Join(r.path, blobPath))
}

// send makes one request. Only the endpoint gets the token, and never the CDN.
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
