package source

import (
	"context"
	"encoding/pem"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
)

// server answers with the request's headers, or redirects to the query's "to".
type server struct {
	*httptest.Server
	connections atomic.Int64
}

func newServer(t *testing.T, ip string) *server {
	t.Helper()
	listener, err := net.Listen("tcp", ip+":0")
	require.NoError(t, err)
	s := &server{}
	s.Server = &httptest.Server{Listener: listener, Config: &http.Server{
		Handler: http.HandlerFunc(echo),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				s.connections.Add(1)
			}
		},
	}}
	s.Start()
	t.Cleanup(s.Close)
	return s
}

func echo(w http.ResponseWriter, r *http.Request) {
	if to := r.URL.Query().Get("to"); to != "" {
		w.Header().Set("Location", to)
		w.WriteHeader(http.StatusFound)
	}
	_ = r.Header.Write(w)
}

func get(t *testing.T, network *Network, url string) (string, error) {
	t.Helper()
	client, err := network.Client(nil)
	require.NoError(t, err)
	defer client.CloseIdleConnections()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	require.NoError(t, err)
	req.Header = http.Header{"Authorization": {"Bearer hush"}, "X-Amz-Security-Token": {"hush"}, "Range": {"bytes=1-"}}
	resp, err := client.Do(req)
	if err != nil {
		return "", TransportFault(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return string(body), err
}

func TestTheGuardHoldsOnEveryDialAndRedirect(t *testing.T) {
	open, closed := newServer(t, "127.0.0.2"), newServer(t, "127.0.0.1")
	byName := strings.Replace(closed.URL, "127.0.0.1", "localhost", 1)
	for _, policy := range []Policy{{Deny: []string{"127.0.0.1", "::1"}}, {Allow: []string{"127.0.0.2/32"}}} {
		network := networkOf(t, policy)
		_, err := get(t, network, open.URL)
		require.NoError(t, err)
		for _, url := range []string{closed.URL + "?hush", byName, open.URL + "?to=" + closed.URL, open.URL + "?to=" + byName} {
			_, err := get(t, network, url)
			requireFault(t, err, fault.AddressDenied, "the chart's sources.")
		}
		_, err = network.DialContext(t.Context(), "tcp", closed.Listener.Addr().String())
		requireFault(t, err, fault.AddressDenied, "127.0.0.1")
	}
	assert.Zero(t, closed.connections.Load())
}

func TestRedirectsLeaveCredentialsBehind(t *testing.T) {
	home, otherPort, otherHost := newServer(t, "127.0.0.1"), newServer(t, "127.0.0.1"), newServer(t, "127.0.0.2")
	for to, carried := range map[string]int{"/moved": 2, otherPort.URL: 0, otherHost.URL: 0, otherPort.URL + "?to=" + home.URL: 0} {
		headers, err := get(t, networkOf(t, Policy{}), home.URL+"?to="+to)
		require.NoError(t, err)
		assert.Equal(t, carried, strings.Count(headers, "hush"), to)
		assert.Contains(t, headers, "Range: bytes=1-")
		assert.NotContains(t, headers, "Referer")
		assert.NotContains(t, headers, "gzip")
	}
}

func TestTransportFaultsHoldNoSignature(t *testing.T) {
	s, network := newServer(t, "127.0.0.1"), networkOf(t, Policy{})
	for to, cause := range map[string]string{
		"%23":                           "redirected more than 10 times",
		"http://[bad/f?sig=hush":        "Location",
		"http://user:hush@h:port/f":     "Location",
		"ftp://user:hush@h/f?sig=hush":  "unsupported protocol",
		"/%25zz?sig=a%22b%26again=hush": "Location",
	} {
		_, err := get(t, network, s.URL+"/f?sig=hush&to="+to)
		requireFault(t, err, fault.SourceUnavailable, cause)
	}
	s.Close()
	_, err := get(t, network, s.URL+"/f?sig=hush")
	requireFault(t, err, fault.SourceUnavailable, "connection refused")
}

// forwarder is a proxy that answers plain requests itself, and leads every tunnel to one TLS server.
type forwarder struct {
	url    string
	bundle []byte

	mu    sync.Mutex
	asked []string
}

func newForwarder(t *testing.T) *forwarder {
	behind := httptest.NewTLSServer(http.HandlerFunc(echo))
	t.Cleanup(behind.Close)
	f := &forwarder{bundle: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: behind.Certificate().Raw})}
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		f.mu.Lock()
		f.asked = append(f.asked, r.Method+" "+r.Host+" "+r.Header.Get("Proxy-Authorization"))
		f.mu.Unlock()
		if r.Method != http.MethodConnect {
			echo(w, r)
			return
		}
		far, farErr := net.Dial("tcp", behind.Listener.Addr().String())
		near, _, nearErr := http.NewResponseController(w).Hijack()
		if !assert.NoError(t, errors.Join(farErr, nearErr)) {
			return
		}
		defer near.Close()
		_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(far, near); _ = far.Close() }()
		_, _ = io.Copy(near, far)
	}))
	t.Cleanup(front.Close)
	f.url = front.URL
	return f
}

func (f *forwarder) requests() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.asked
}

// proxied looks names up in a table, so that no query leaves the test.
func proxied(t *testing.T, policy Policy) *Network {
	network := networkOf(t, policy)
	network.proxy.lookup = func(_ context.Context, _, host string) ([]netip.Addr, error) {
		if host == "inside.test" {
			return []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("127.0.0.9")}, nil
		}
		return nil, errors.New("no such host")
	}
	return network
}

func TestTheProxyCarriesHTTPAndHTTPS(t *testing.T) {
	via := newForwarder(t)
	// The proxy is the administrator's own, so its address needs no exception.
	network := proxied(t, Policy{Proxy: "u:p@" + strings.TrimPrefix(via.url, "http://") + "\n", CABundle: via.bundle, Deny: []string{"127.0.0.0/8"}})
	_, err := get(t, network, "http://outside.test/f")
	require.NoError(t, err)
	headers, err := get(t, network, "https://example.com/f") // The name on httptest's certificate.
	require.NoError(t, err)
	assert.NotContains(t, headers, "Proxy-Authorization")
	assert.Equal(t, []string{"GET outside.test Basic dTpw", "CONNECT example.com:443 Basic dTpw"}, via.requests())
}

func TestTheGuardHoldsBehindTheProxy(t *testing.T) {
	via := newForwarder(t)
	network := proxied(t, Policy{Proxy: via.url, Deny: []string{"127.0.0.0/8", "192.0.2.7", "*.corp.test"}})
	for _, url := range []string{"http://inside.test/f", "https://a.corp.test/f", "http://192.0.2.7/f", via.url, "http://outside.test/?to=http://inside.test/"} {
		_, err := get(t, network, url)
		requireFault(t, err, fault.AddressDenied, "sources.deny")
	}
	_, err := get(t, proxied(t, Policy{Proxy: via.url, Allow: []string{"10.0.0.0/8"}}), "http://outside.test/f")
	requireFault(t, err, fault.AddressDenied, "sources.allow")
	assert.Equal(t, []string{"GET outside.test "}, via.requests())
}

func TestNoProxy(t *testing.T) {
	transport, err := proxied(t, Policy{Proxy: "proxy.test:3128", NoProxy: ".svc, 10.0.0.0/8"}).Transport(nil)
	require.NoError(t, err)
	for url, direct := range map[string]bool{"http://minio.ns.svc:9000/f": true, "https://10.1.2.3/f": true, "https://outside.test/f": false} {
		via, err := transport.Proxy(httptest.NewRequest(http.MethodGet, url, nil))
		require.NoError(t, err)
		assert.Equal(t, direct, via == nil, url)
	}
}
