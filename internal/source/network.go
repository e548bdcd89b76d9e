package source

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"syscall"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
)

const (
	dialTimeout      = 6 * time.Second
	handshakeTimeout = 10 * time.Second
	headerTimeout    = 30 * time.Second
	idleTimeout      = 30 * time.Second
	// idleConnections is more than a download uses at once, so that none is closed between two ranges.
	idleConnections = 1 << 14
	maxRedirects    = 10
)

// Policy is the administrator's rules for reaching sources, from the chart's sources.* values.
type Policy struct {
	// Allow and Deny hold host patterns, IP addresses and CIDRs. Deny wins.
	// An Allow that is not empty admits only what matches it, by name or by address.
	Allow, Deny []string
	// CABundle is PEM certificates to trust beside the system's.
	CABundle []byte
	// Proxy carries HTTP and HTTPS, except to the hosts in NoProxy, a list in the form of NO_PROXY.
	Proxy, NoProxy string
	// ResolvConf is the text of the pod's /etc/resolv.conf, from which a tenant's search list is derived.
	ResolvConf []byte
}

// Network makes all of a source's connections. It applies the Policy's address rules, proxy and CA bundle.
type Network struct {
	guard guard
	roots *x509.CertPool
	proxy *proxy // nil if there is none

	resolver *net.Resolver
	dns      clusterDNS
	// named is the hosts that the policy names, which every namespace may reach.
	named   rules
	locator Locator
	tenant  *tenantState // nil unless this comes from For
}

// NewNetwork checks policy. The zero Policy allows every address.
func NewNetwork(policy Policy) (*Network, error) {
	allow, allowErr := parseRules("sources.allow", policy.Allow)
	deny, denyErr := parseRules("sources.deny", policy.Deny)
	via, proxyErr := parseProxy(policy.Proxy, policy.NoProxy)
	if err := errors.Join(allowErr, denyErr, proxyErr); err != nil {
		return nil, err
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("reading the system's certificates: %w", err)
	}
	bundle := pemText(policy.CABundle)
	if bundle != "" && !roots.AppendCertsFromPEM([]byte(bundle)) {
		return nil, errors.New("sources.caBundle holds no PEM certificate")
	}
	named := allow.specific()
	if via != nil {
		named.names = append(named.names, via.host)
	}
	return &Network{
		guard: guard{allow: allow, deny: deny}, roots: roots, proxy: via,
		resolver: net.DefaultResolver, dns: parseResolvConf(policy.ResolvConf), named: named,
	}, nil
}

// AllowingAll returns a copy of n that ignores sources.allow, for servers that only the chart can name.
func (n *Network) AllowingAll() *Network {
	open := *n
	open.guard.allow = rules{}
	return &open
}

// DialContext connects directly, if the guard admits both the name and the address that it resolves to.
func (n *Network) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, fault.New(fault.InvalidSpec, "%w: write it as host:port", err)
	}
	if err := n.guard.checkName(host); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	var conn net.Conn
	err = n.search(ctx, host, func(name dnsName) (err error) {
		dialer := net.Dialer{Resolver: n.resolver}
		dialer.ControlContext = func(ctx context.Context, _, dialled string, _ syscall.RawConn) error {
			addr, err := netip.ParseAddrPort(dialled)
			if err != nil {
				return deniedError(host)
			}
			return n.admit(ctx, name, addr.Addr())
		}
		conn, err = dialChosen(ctx, &dialer, network, name.full, port)
		return err
	})
	if failure, ok := errors.AsType[*fault.Error](err); ok {
		return nil, failure
	}
	return conn, err
}

// Transport returns a new guarded transport that also trusts extraCA, a Secret's ca.crt.
// It never decompresses, and speaks HTTP/1.1, so that each range has a connection's bandwidth to itself.
func (n *Network) Transport(extraCA []byte) (*http.Transport, error) {
	roots := n.roots
	if extra := pemText(extraCA); extra != "" {
		roots = roots.Clone()
		if !roots.AppendCertsFromPEM([]byte(extra)) {
			return nil, fault.New(fault.InvalidSpec,
				"the Secret's ca.crt holds no PEM certificate: it should start with -----BEGIN CERTIFICATE-----")
		}
	}
	transport := &http.Transport{
		DialContext:            n.DialContext,
		TLSClientConfig:        &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12},
		Protocols:              new(http.Protocols),
		DisableCompression:     true,
		TLSHandshakeTimeout:    handshakeTimeout,
		ResponseHeaderTimeout:  headerTimeout,
		IdleConnTimeout:        idleTimeout,
		MaxIdleConnsPerHost:    idleConnections,
		MaxResponseHeaderBytes: 1 << 20,
	}
	transport.Protocols.SetHTTP1(true)
	if n.proxy != nil {
		route := &proxyRoute{proxy: n.proxy, network: n, admitted: map[string]admission{}}
		transport.Proxy, transport.DialContext = route.choose, route.dial
	}
	return transport, nil
}

// Client returns a client on a new Transport. A redirect to another host, port or scheme leaves
// credentials behind, and Referer is never sent.
func (n *Network) Client(extraCA []byte) (*http.Client, error) {
	transport, err := n.Transport(extraCA)
	if err != nil {
		return nil, err
	}
	return &http.Client{Transport: transport, CheckRedirect: checkRedirect}, nil
}

// harmlessHeaders may follow a redirect anywhere. Any other might be a credential.
var harmlessHeaders = []string{"Accept", "Accept-Encoding", "Cache-Control", "Range", "User-Agent"}

func checkRedirect(next *http.Request, via []*http.Request) error {
	if len(via) > maxRedirects {
		return fault.New(fault.SourceUnavailable,
			"%s redirected more than %d times: check the URI, and whether it needs a login", via[0].URL.Host, maxRedirects)
	}
	next.URL.RawQuery = EscapeQuery(next.URL.RawQuery)
	next.Header.Del("Referer")
	if slices.ContainsFunc(via, func(hop *http.Request) bool { return !SameOrigin(hop.URL, next.URL) }) {
		for name := range next.Header {
			if !slices.Contains(harmlessHeaders, name) {
				delete(next.Header, name)
			}
		}
	}
	return nil
}

// SameOrigin reports whether two HTTP URLs have one scheme, host and port, so that one's credentials may go to the other.
func SameOrigin(a, b *url.URL) bool {
	return a.Scheme == b.Scheme && hostPort(a) == hostPort(b)
}

var defaultPorts = map[string]string{"http": "80", "https": "443", "socks5": "1080", "socks5h": "1080"}

func hostPort(u *url.URL) string {
	port := u.Port()
	if port == "" {
		port = defaultPorts[u.Scheme]
	}
	return net.JoinHostPort(canonicalName(u.Hostname()), port)
}
