package web

import (
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/origin"
)

const text = "the file's bytes"

var longAgo = time.Unix(1_600_000_000, 0)

func open(t *testing.T, raw string, secret source.Secret, policy source.Policy) (source.Source, error) {
	t.Helper()
	uri, _, err := source.ParseURI(raw, "")
	require.NoError(t, err)
	network, err := source.NewNetwork(policy)
	require.NoError(t, err)
	src, err := New(source.Config{URI: uri, Secret: secret, Network: network})
	if err == nil {
		t.Cleanup(func() { _ = src.Close() })
	}
	return src, err
}

// fetch pins a file, and checks that it then reads as text.
func fetch(t *testing.T, raw string, secret source.Secret, policy source.Policy) (source.Resolution, error) {
	t.Helper()
	src, err := open(t, raw, secret, policy)
	if err != nil {
		return source.Resolution{}, err
	}
	resolved, err := src.Resolve(t.Context(), nil)
	if err != nil {
		return resolved, err
	}
	got, err := sourcetest.Read(t.Context(), src, resolved.Blobs[0], 0, -1)
	if err == nil {
		require.Equal(t, text, string(got))
	}
	return resolved, err
}

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func serveText(w http.ResponseWriter, r *http.Request) {
	http.ServeContent(w, r, "", longAgo, strings.NewReader(text))
}

// requireFault also checks that err does not hold "hush", which these tests use for every credential.
func requireFault(t *testing.T, err error, reason fault.Reason, cause string) {
	t.Helper()
	require.ErrorContains(t, err, cause)
	require.Equal(t, reason, fault.ReasonOf(err), err)
	require.NotContains(t, err.Error(), "hush")
}

func TestContract(t *testing.T) {
	server, err := origin.Start("127.0.0.1:0")
	require.NoError(t, err)
	defer server.Down()
	sourcetest.Run(t, sourcetest.Fixture{
		Put:    func(_ *testing.T, path string, data []byte) { server.Put(path, data) },
		Delete: func(_ *testing.T, path string) { server.Delete(path) },
		Source: func(t *testing.T, path string) source.Source {
			src, err := open(t, server.URL(path), nil, source.Policy{})
			require.NoError(t, err)
			return src
		},
	})
}

func secretOf(pairs ...string) source.Secret {
	secret := source.Secret{}
	for i := 0; i < len(pairs); i += 2 {
		secret[pairs[i]] = []byte(pairs[i+1])
	}
	return secret
}

func TestLogins(t *testing.T) {
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user+" "+password == "me hush:@" || r.Header.Get("Authorization") == "Bearer hush" {
			serveText(w, r)
		} else {
			http.Error(w, "hush", http.StatusUnauthorized)
		}
	}) + "/f"
	as := func(user string) string { return strings.Replace(url, "//", "//"+user+"@", 1) }
	for name, c := range map[string]struct {
		url    string
		secret source.Secret
		reason fault.Reason
		cause  string
	}{
		"token":              {url: url, secret: secretOf("token", "\ufeffhush\r\n")},
		"token with Bearer":  {url: url, secret: secretOf("token", "Bearer hush")},
		"password":           {url: url, secret: secretOf("username", "me\n", "password", "hush:@\n")},
		"user info":          {url: as("me:hush:@")},
		"user in the URI":    {url: as("me"), secret: secretOf("password", "hush:@")},
		"none":               {url + "?sig=hush", nil, fault.AccessDenied, "401"},
		"wrong token":        {url, secretOf("token", "hush-not"), fault.AccessDenied, "secretRef"},
		"wrong user info":    {as("me:hush"), nil, fault.AccessDenied, "401"},
		"other keys":         {url, secretOf("apikey", "hush"), fault.AccessDenied, "none of the keys"},
		"token on two lines": {url, secretOf("token", "hush\nhush"), fault.InvalidSpec, "line break"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := fetch(t, c.url, c.secret, source.Policy{})
			if c.reason != "" {
				requireFault(t, err, c.reason, c.cause)
				return
			}
			require.NoError(t, err)
		})
	}
}

func TestAQueryIsNoPartOfAVersion(t *testing.T) {
	resolved, err := fetch(t, serve(t, serveText)+"/f?sig=hush", nil, source.Policy{})
	require.NoError(t, err)
	assert.NotContains(t, fmt.Sprint(resolved.Version, resolved.Blobs), "hush")
}

func TestAPrivateCA(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(serveText))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	url, ca := server.URL+"/f?sig=hush", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	for name, saved := range map[string]string{"clean": ca, "CRLF": strings.ReplaceAll(ca, "\n", "\r\n"), "with a BOM": "\ufeff" + ca, "no last newline": strings.TrimSpace(ca)} {
		_, err := fetch(t, url, secretOf("ca.crt", saved), source.Policy{})
		assert.NoError(t, err, name)
		_, err = fetch(t, url, nil, source.Policy{CABundle: []byte(saved)})
		assert.NoError(t, err, name)
	}
	_, err := fetch(t, url, nil, source.Policy{})
	requireFault(t, err, fault.SourceUnavailable, "ca.crt")
	_, err = fetch(t, url, secretOf("ca.crt", "hush"), source.Policy{})
	requireFault(t, err, fault.InvalidSpec, "no PEM certificate")
}

func TestThePolicyApplies(t *testing.T) {
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "http://outside.test/f", r.RequestURI)
		serveText(w, r)
	})
	_, err := fetch(t, "http://outside.test/f", nil, source.Policy{Proxy: url})
	require.NoError(t, err)
	_, err = fetch(t, url+"/f?sig=hush", nil, source.Policy{Deny: []string{"127.0.0.0/8"}})
	requireFault(t, err, fault.AddressDenied, "sources.deny")
}

func TestAURIWithNoHost(t *testing.T) {
	_, err := open(t, "https:/h/f", nil, source.Policy{})
	requireFault(t, err, fault.InvalidSpec, "no host")
}

func TestARedirectWithASpaceInItsQuery(t *testing.T) {
	_, err := fetch(t, serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/a b" && r.FormValue("name") == "a b" {
			serveText(w, r)
			return
		}
		w.Header().Set("Location", "/a b?name=a b")
		w.WriteHeader(http.StatusFound)
	})+"/f", nil, source.Policy{})
	require.NoError(t, err)
}

func TestALatestLinkThatMovesIsAnotherOrigin(t *testing.T) {
	var release atomic.Int64
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/latest" {
			http.Redirect(w, r, fmt.Sprint("/v", release.Load()), http.StatusFound)
		} else {
			serveText(w, r)
		}
	}) + "/latest"
	before, err := fetch(t, url, nil, source.Policy{})
	require.NoError(t, err)
	release.Add(1)
	after, err := fetch(t, url, nil, source.Policy{})
	require.NoError(t, err)
	assert.NotEqual(t, before.Origin, after.Origin)
}

func TestLabelsThatVaryForOneFile(t *testing.T) {
	var requests atomic.Int64
	for name, tag := range map[string]func(*http.Request) string{
		"replicas": func(*http.Request) string { return fmt.Sprintf(`"inode-%d"`, requests.Add(1)%3) },
		"weakened when whole": func(r *http.Request) string {
			return map[bool]string{true: `W/"a"`, false: `"a"`}[r.Header.Get("Range") == ""]
		},
		"another when whole": func(r *http.Request) string { return fmt.Sprintf(`"%t"`, r.Header.Get("Range") == "") },
		"not text":           func(*http.Request) string { return "\"caf\xe9 " + strings.Repeat("x", 100) + `"` },
	} {
		resolved, err := fetch(t, serve(t, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("ETag", tag(r))
			serveText(w, r)
		})+"/f", nil, source.Policy{})
		require.NoError(t, err, name)
		assert.Regexp(t, `^[!-~]{1,64}$`, resolved.Version, name)
	}
}

func TestATimeOfDayIsNoVersion(t *testing.T) {
	resolved, err := fetch(t, serve(t, func(w http.ResponseWriter, r *http.Request) {
		now := time.Now()
		w.Header().Set("Date", now.UTC().Format(http.TimeFormat))
		http.ServeContent(w, r, "", now, strings.NewReader(text))
	})+"/f", nil, source.Policy{})
	require.NoError(t, err)
	assert.Empty(t, resolved.Version+resolved.Blobs[0].Version)
}

func TestAnEmptyFileThatRefusesARange(t *testing.T) {
	src, err := open(t, serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Range") != "" {
			w.WriteHeader(http.StatusRequestedRangeNotSatisfiable)
		}
	})+"/f", nil, source.Policy{})
	require.NoError(t, err)
	resolved, err := src.Resolve(t.Context(), nil)
	require.NoError(t, err)
	assert.Zero(t, resolved.Blobs[0].Size)
}
