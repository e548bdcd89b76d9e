// Package cloud stands in for AWS, Google and Azure in tests. Their storage is served by MinIO, fake-gcs-server and
// Azurite. Google's and Azure's token services have no such emulator, so this package has small ones of its own.
package cloud

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/cert"
)

// Site is an address at which a test runs its servers, with one certificate for all of them.
type Site struct {
	// CA is in PEM.
	CA []byte
	// Client trusts it.
	Client *http.Client

	t    testing.TB
	host string
	key  []byte
}

// NewSite returns a site at an IP address of this machine. Its servers run until the test ends.
func NewSite(t testing.TB, host string) *Site {
	t.Helper()
	ca, key, err := cert.GenerateSelfSignedCertKey(host, nil, nil)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	require.True(t, roots.AppendCertsFromPEM(ca))
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, MaxIdleConnsPerHost: 16}}
	t.Cleanup(client.CloseIdleConnections)
	return &Site{CA: ca, Client: client, t: t, host: host, key: key}
}

func (s *Site) listen() net.Listener {
	listener, err := net.Listen("tcp", net.JoinHostPort(s.host, "0"))
	require.NoError(s.t, err)
	return listener
}

// freeAddress is for a program that listens by itself.
func (s *Site) freeAddress() (address, port string) {
	listener := s.listen()
	defer listener.Close()
	_, port, _ = net.SplitHostPort(listener.Addr().String())
	return listener.Addr().String(), port
}

// Serve starts an HTTPS server, and returns its URL.
func (s *Site) Serve(handler http.Handler) string {
	pair, err := tls.X509KeyPair(s.CA, s.key)
	require.NoError(s.t, err)
	server := &httptest.Server{
		Listener: s.listen(), Config: &http.Server{Handler: handler}, TLS: &tls.Config{Certificates: []tls.Certificate{pair}},
	}
	server.StartTLS()
	s.t.Cleanup(server.Close)
	return server.URL
}

func (s *Site) answers(url string) bool {
	resp, err := s.Client.Get(url)
	return err == nil && resp.Body.Close() == nil
}

// send makes a request that must succeed, and returns the response's body. header has names and values in turns.
func (s *Site) send(t testing.TB, method, url string, body []byte, header ...string) []byte {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, url, bytes.NewReader(body))
	require.NoError(t, err)
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	resp, err := s.Client.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	require.Less(t, resp.StatusCode, http.StatusMultipleChoices, "%s %s: %s", method, url, answer)
	return answer
}

type object = map[string]any

func writeJSON(w http.ResponseWriter, status int, body object) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}

// refuse answers as an OAuth 2 server does.
func refuse(w http.ResponseWriter, code, description string) {
	writeJSON(w, http.StatusBadRequest, object{"error": code, "error_description": description})
}

// subjectOf has the API server verify one of its tokens for an audience. It returns "" unless the token is valid.
func subjectOf(r *http.Request, cluster kubernetes.Interface, token, audience string) string {
	review, err := cluster.AuthenticationV1().TokenReviews().Create(r.Context(), &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: []string{audience}},
	}, metav1.CreateOptions{})
	if err != nil || !review.Status.Authenticated {
		return ""
	}
	return review.Status.User.Username
}

// Subject is the name by which a cloud knows a ServiceAccount.
func Subject(namespace, name string) string { return "system:serviceaccount:" + namespace + ":" + name }
