package source

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http/httpproxy"

	"github.com/jobcache/jobcache/internal/fault"
)

const (
	lookupTimeout = 2 * time.Second
	// admissionTTL spares a directory of small files one DNS query for each.
	admissionTTL = 30 * time.Second
)

// proxy is the administrator's proxy for HTTP and HTTPS.
type proxy struct {
	host, address string
	// forURL returns nil for a URL that is reached directly.
	forURL func(*url.URL) (*url.URL, error)
	lookup func(ctx context.Context, network, host string) ([]netip.Addr, error)
}

func parseProxy(raw, noProxy string) (*proxy, error) {
	if raw = strings.TrimSpace(raw); raw == "" {
		return nil, nil
	}
	if !strings.Contains(raw, "://") {
		raw = "http://" + raw
	}
	parsed, err := url.Parse(raw)
	if err != nil || parsed.Hostname() == "" || defaultPorts[parsed.Scheme] == "" {
		// The value may hold a password, so it is not shown.
		return nil, errors.New(
			"sources.proxy is not an http, https or socks5 URL: write it like http://proxy.example.org:3128")
	}
	config := httpproxy.Config{HTTPProxy: raw, HTTPSProxy: raw, NoProxy: noProxy}
	return &proxy{
		host: canonicalName(parsed.Hostname()), address: hostPort(parsed),
		forURL: config.ProxyFunc(), lookup: net.DefaultResolver.LookupNetIP,
	}, nil
}

// proxyRoute applies the guard to one transport's requests before they go to the proxy, which does the dialling.
type proxyRoute struct {
	proxy   *proxy
	network *Network

	mu       sync.Mutex
	admitted map[string]admission
}

// admission records that the guard has allowed a host.
type admission struct {
	at time.Time
	// direct is set for a name in the tenant's namespace, which the proxy would not resolve to the same host.
	direct bool
}

func (r *proxyRoute) choose(req *http.Request) (*url.URL, error) {
	via, err := r.proxy.forURL(req.URL)
	if err != nil {
		return nil, err
	}
	// dial exempts the proxy's address, so a URI that names it is checked here.
	if via != nil || hostPort(req.URL) == r.proxy.address {
		if direct, err := r.admit(req.Context(), req.URL.Hostname()); err != nil || direct {
			return nil, err
		}
	}
	return via, nil
}

func (r *proxyRoute) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if hostPort(&url.URL{Host: address}) == r.proxy.address {
		return (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, network, address)
	}
	return r.network.DialContext(ctx, network, address)
}

func (r *proxyRoute) admit(ctx context.Context, host string) (direct bool, err error) {
	r.mu.Lock()
	earlier := r.admitted[host]
	r.mu.Unlock()
	if time.Since(earlier.at) < admissionTTL {
		return earlier.direct, nil
	}
	if direct, err = r.check(ctx, host); err != nil {
		return false, err
	}
	if err := ctx.Err(); err != nil {
		return false, err // A lookup that was cut short proves nothing.
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.admitted[host] = admission{at: time.Now(), direct: direct}
	return direct, nil
}

func (r *proxyRoute) check(ctx context.Context, host string) (direct bool, err error) {
	n := r.network
	if err := n.guard.checkName(host); err != nil {
		return false, err
	}
	if n.tenant == nil && len(n.guard.allow.prefixes)+len(n.guard.deny.prefixes) == 0 {
		return false, nil
	}
	name, addrs, err := r.resolve(ctx, host)
	if err != nil {
		return false, r.checkUnresolved(ctx, host)
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	for _, addr := range addrs {
		if err := n.admit(ctx, name, addr.Unmap()); err != nil {
			return false, err
		}
	}
	return name.relative, nil
}

func (r *proxyRoute) resolve(ctx context.Context, host string) (found dnsName, addrs []netip.Addr, err error) {
	if addr, err := netip.ParseAddr(canonicalName(host)); err == nil {
		return dnsName{host: host, full: host}, []netip.Addr{addr}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	ascii := canonicalName(host)
	if strings.HasSuffix(host, ".") {
		ascii += "."
	}
	err = r.network.search(ctx, ascii, func(name dnsName) (err error) {
		found = name
		addrs, err = r.proxy.lookup(ctx, "ip", name.full)
		return err
	})
	return found, addrs, err
}

// checkUnresolved checks a host that does not resolve here. Outside names often resolve only on the proxy,
// but a Service's name must not be left to it.
func (r *proxyRoute) checkUnresolved(ctx context.Context, host string) error {
	n, name := r.network, canonicalName(host)
	if err := n.guard.checkUnresolved(host); err != nil || n.tenant == nil {
		return err
	}
	n.tenant.firstHost.CompareAndSwap(nil, &host)
	if n.exempt(dnsName{host: host, full: host}, netip.Addr{}) {
		return nil
	}
	if strings.HasSuffix(name, ".svc") || strings.HasSuffix(name, "."+n.dns.serviceZone) ||
		!strings.Contains(name, ".") && !r.proxyIsOpen(ctx) {
		return fault.New(fault.SourceUnavailable, "%s does not resolve in the namespace %s: check the Service's name",
			host, n.tenant.Namespace)
	}
	return nil
}

// proxyIsOpen reports whether every tenant may reach what the proxy finds under a short name.
// A proxy that is a pod completes such a name in its own namespace.
func (r *proxyRoute) proxyIsOpen(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	addrs, err := r.proxy.lookup(ctx, "ip", r.proxy.host)
	if err != nil || len(addrs) == 0 {
		return false
	}
	place, err := r.network.locate(ctx, addrs[0])
	return err == nil && place == PlaceOpen
}
