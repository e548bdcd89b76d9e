package source

import (
	"net/url"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
)

// ParseEndpoint reads a server's address, which may have a path, and returns it with no final slash.
// scheme is for an address that has none, and what names the setting in an error.
func ParseEndpoint(what, raw, scheme string) (*url.URL, error) {
	if raw = strings.TrimSpace(raw); !strings.Contains(raw, "://") {
		raw = scheme + "://" + raw
	}
	endpoint, err := url.Parse(strings.TrimRight(raw, "/"))
	if err != nil || endpoint.Hostname() == "" || endpoint.User != nil || endpoint.RawQuery != "" ||
		endpoint.Scheme != "http" && endpoint.Scheme != "https" {
		return nil, fault.New(fault.InvalidSpec, "%s is not a server's address: write it like https://server.example.org", what)
	}
	return &url.URL{Scheme: endpoint.Scheme, Host: strings.ToLower(endpoint.Host), Path: endpoint.Path, RawPath: endpoint.RawPath}, nil
}
