package peer_test

import (
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/peercert"
	"github.com/jobcache/jobcache/internal/pipeline"
	"github.com/jobcache/jobcache/test/hub"
)

// caller is a client of the peer port, with a certificate of the test's choice.
type caller struct {
	*http.Client
	address string
}

var callersKey = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))

func (n *node) caller(certificate []byte, key ed25519.PrivateKey) caller {
	config := &tls.Config{InsecureSkipVerify: true}
	if certificate != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return &tls.Certificate{Certificate: [][]byte{certificate}, PrivateKey: key}, nil
		}
	}
	c := caller{&http.Client{Transport: &http.Transport{TLSClientConfig: config}}, n.Address}
	n.w.Cleanup(c.CloseIdleConnections)
	return c
}

func (w *world) clientCert(by *peercert.Authority, key content.Key) []byte {
	w.callers++
	certificate, err := by.ClientCert(peercert.Client{Node: fmt.Sprint("caller", w.callers), Key: key, Ticket: 99}, callersKey.Public().(ed25519.PublicKey))
	require.NoError(w, err)
	return certificate
}

func (c caller) ask(call, query string) (status int, body []byte, err error) {
	response, err := c.Get((&url.URL{Scheme: "https", Host: c.address, Path: "/peer/v2/" + call, RawQuery: query}).String())
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	body, err = io.ReadAll(response.Body)
	return response.StatusCode, body, err
}

func TestOnlyAClientCertOpensAnEntry(t *testing.T) {
	w := newWorld(t, calm)
	secret := []byte("a tenant's private bytes")
	entry, holder := w.file(secret), w.node()
	holder.get(entry)
	other := w.file([]byte("another's"))
	holder.get(other)
	foreign, err := peercert.NewAuthority([32]byte{2})
	require.NoError(t, err)
	identity, err := w.broker.Authority.Identity("caller", callersKey.Public().(ed25519.PublicKey))
	require.NoError(t, err)
	_, otherKey, _ := ed25519.GenerateKey(nil)
	opens := func(certificate []byte, key ed25519.PrivateKey) bool {
		_, body, _ := holder.caller(certificate, key).ask("piece", "piece=0&key="+string(entry.Key))
		return bytes.Contains(body, secret)
	}

	assert.True(t, opens(w.clientCert(w.broker.Authority, entry.Key), callersKey))
	assert.False(t, opens(nil, nil), "no certificate")
	assert.False(t, opens(identity, callersKey), "a node's identity")
	assert.False(t, opens(w.clientCert(w.broker.Authority, other.Key), callersKey), "a client certificate for another entry")
	assert.False(t, opens(w.clientCert(foreign, entry.Key), callersKey), "another cluster's client certificate")
	assert.False(t, opens(w.clientCert(w.broker.Authority, entry.Key), otherKey), "another node's client certificate")
}

func TestUploadsAreBounded(t *testing.T) {
	w := newWorld(t, calm)
	entry, holder := w.file([]byte("rows")), w.node()
	holder.get(entry)
	status := func(c caller) int {
		status, _, err := c.ask("piece", "piece=0")
		require.NoError(t, err)
		return status
	}
	var last caller
	for range 2*pipeline.Stripes + 4 {
		last = holder.caller(w.clientCert(w.broker.Authority, entry.Key), callersKey)
		require.Equal(t, http.StatusOK, status(last))
	}
	late := holder.caller(w.clientCert(w.broker.Authority, entry.Key), callersKey)
	assert.Equal(t, http.StatusTooManyRequests, status(late))
	last.CloseIdleConnections()
	w.until("its place to be free", func() bool { return status(late) == http.StatusOK })
}

// FuzzRequest asks about a directory, beside which its node keeps other things.
func FuzzRequest(f *testing.F) {
	for _, query := range []string{
		"name=a&piece=0", "name=a&piece=-1", "name=a&piece=1", "name=a&piece=9223372036854775807", "name=a&piece=x", "piece=0", "%zz",
		"name=../footprint.json&piece=0", "name=/../../holds&piece=0", "name=a/../../footprint.json&piece=0", "name=%00&piece=0",
	} {
		f.Add(query)
	}
	w := worldIn(f, calm)
	source := hub.Start(f, hub.Options{})
	source.Commit("owner/model", "main", files{"a": []byte("the only blob")})
	entry, holder := w.pin(content.Entry{Kind: content.Directory}, "hf://owner/model", source.Secret("")), w.node()
	holder.get(entry)
	c := holder.caller(w.clientCert(w.broker.Authority, entry.Key), callersKey)
	f.Fuzz(func(t *testing.T, query string) {
		if _, err := url.Parse("https://host/?" + query); err != nil || len(query) > 1000 || strings.ContainsAny(query, "# ") {
			return // No client could send it.
		}
		values, _ := url.ParseQuery(query)
		index, err := strconv.Atoi(values.Get("piece"))
		status, body, askErr := c.ask("piece", query)
		require.NoError(t, askErr)
		exists := err == nil && index == 0 && path.Clean(values.Get("name")) == "a"
		require.Equal(t, exists, len(body) > 0, "it gave %d %q", status, body)
		_, body, askErr = c.ask("meta", query)
		require.NoError(t, askErr)
		require.Equal(t, err == nil && slices.Contains([]string{peer.ListingFile, manifest.File}, values.Get("name")), len(body) > 0)
	})
}
