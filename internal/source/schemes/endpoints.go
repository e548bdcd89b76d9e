package schemes

import (
	"fmt"
	"maps"
	"net/url"
	"strings"

	"github.com/jobcache/jobcache/internal/source"
)

// Endpoints is the chart's sources.endpoints: the default server of the schemes s3 and hf.
type Endpoints map[string]string

// Set adds an endpoint that is written SCHEME=ADDRESS.
func (e Endpoints) Set(text string) error {
	scheme, raw, _ := strings.Cut(text, "=")
	if scheme != "s3" && scheme != "hf" {
		return fmt.Errorf("sources.endpoints has the key %.20q: it takes only s3 and hf", scheme)
	}
	endpoint, err := source.ParseEndpoint("sources.endpoints."+scheme, raw, "https")
	if err == nil {
		e[scheme] = endpoint.String()
	}
	return err
}

// For returns the default server of a URI's scheme, or "".
func (e Endpoints) For(uri *url.URL) string {
	if uri.Scheme == "s3a" {
		return e["s3"]
	}
	return e[uri.Scheme]
}

// Hosts returns the hosts of all endpoints.
func (e Endpoints) Hosts() (hosts []string) {
	for _, endpoint := range e {
		hosts = append(hosts, Hosts(endpoint, "", nil)...)
	}
	return hosts
}

// WithEndpoint returns a copy of a Secret, which may be nil, that leads a URI to a default server. If there is no
// default, or the Secret names a server itself, it returns the Secret and false.
func WithEndpoint(uri *url.URL, secret source.Secret, endpoint string) (_ source.Secret, added bool) {
	keys := known[uri.Scheme].endpointKeys
	if endpoint == "" || len(keys) == 0 || secret.Text(keys...) != "" {
		return secret, false
	}
	led := source.Secret{}
	maps.Copy(led, secret)
	led[keys[0]] = []byte(endpoint)
	return led, true
}
