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
)

const (
	lookupTimeout = 2 * time.Second
	// admissionTTL spares a directory of small files one DNS query for each.
	admissionTTL = 30 * time.Second
)

// proxy is the administrator's proxy for HTTP and HTTPS.
type proxy struct {
	address string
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
		return nil, errors.New("sources.proxy is not an http, https or socks5 URL: write it like http://proxy.example.org:3128")
	}
	config := httpproxy.Config{HTTPProxy: raw, HTTPSProxy: raw, NoProxy: noProxy}
	return &proxy{address: hostPort(parsed), forURL: config.ProxyFunc(), lookup: net.DefaultResolver.LookupNetIP}, nil
}

// proxyRoute keeps one transport's requests guarded although the proxy does the dialling.
type proxyRoute struct {
	proxy   *proxy
	network *Network

	mu       sync.Mutex
	admitted map[string]time.Time
}

func (r *proxyRoute) choose(req *http.Request) (*url.URL, error) {
	via, err := r.proxy.forURL(req.URL)
	if err != nil {
		return nil, err
	}
	// dial exempts the proxy's address, so a URI that names it is checked here.
	if via != nil || hostPort(req.URL) == r.proxy.address {
		if err := r.admit(req.Context(), req.URL.Hostname()); err != nil {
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

func (r *proxyRoute) admit(ctx context.Context, host string) error {
	r.mu.Lock()
	fresh := time.Since(r.admitted[host]) < admissionTTL
	r.mu.Unlock()
	if fresh {
		return nil
	}
	if err := r.check(ctx, host); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err // A lookup that was cut short proves nothing.
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.admitted[host] = time.Now()
	return nil
}

func (r *proxyRoute) check(ctx context.Context, host string) error {
	guard := r.network.guard
	if err := guard.checkName(host); err != nil {
		return err
	}
	if _, err := netip.ParseAddr(canonicalName(host)); err == nil || len(guard.allow.prefixes)+len(guard.deny.prefixes) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	addrs, err := r.proxy.lookup(ctx, "ip", canonicalName(host))
	if err != nil {
		// Behind a proxy, outside names often resolve only on the proxy.
		return guard.checkUnresolved(host)
	}
	for _, addr := range addrs {
		if err := guard.checkAddr(host, addr.Unmap()); err != nil {
			return err
		}
	}
	return nil
}
