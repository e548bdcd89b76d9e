package s3

import (
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
)

func resolveError(t *testing.T, uri string, secret source.Secret) error {
	t.Helper()
	_, err := open(t, uri, secret).Resolve(t.Context(), sourcetest.KeepAll)
	require.Error(t, err, uri)
	return err
}

func withKeys(secret source.Secret) source.Secret {
	return with(with(secret, "AWS_ACCESS_KEY_ID", "AKIAHUNTER"), "AWS_SECRET_ACCESS_KEY", "hunter2")
}

// front is a proxy before the server, which change may make misbehave.
func (s realServer) front(t *testing.T, change func(*http.Request)) http.Handler {
	target, err := url.Parse(s.URL)
	require.NoError(t, err)
	return &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(target)
		r.Out.Host = r.In.Host
		change(r.Out)
	}}
}

func (s realServer) mistakes(t *testing.T) {
	s.MakeBucket(t, "typed")
	s.Put(t, "typed", "libs/a.jar", []byte("jar"))
	admin, reader := source.Secret(s.Secret()), source.Secret(s.User(t, "typed", "s3:GetObject"))
	inPath := with(admin, "AWS_ENDPOINT_URL", s.URL+"/typed/")
	merging := with(admin, "AWS_ENDPOINT_URL", serve(t, s.front(t, func(r *http.Request) {
		r.URL.Path, r.URL.RawPath = path.Clean(r.URL.Path), ""
	}).ServeHTTP).Text("AWS_ENDPOINT_URL"))
	for name, c := range map[string]struct {
		uri    string
		secret source.Secret
		words  string
	}{
		"wildcard":                  {"s3://typed/libs/*.jar", admin, `end the URI at "libs/", and add include: ["/*.jar"]`},
		"wildcard, no listing":      {"s3://typed/libs/*.jar", reader, "include"},
		"wildcard in a prefix":      {"s3://typed/day=*/part/", admin, `include: ["/day=*/part/"]`},
		"alternatives":              {"s3://typed/libs/{a,b}.jar", admin, "one pattern for each"},
		"bucket in path, object":    {"s3://typed/libs/a.jar", inPath, "AWS_ENDPOINT_URL to " + s.URL},
		"bucket in path, directory": {"s3://typed/libs/", inPath, "AWS_ENDPOINT_URL to " + s.URL},
		"bucket in path, all":       {"s3://typed/", inPath, "AWS_ENDPOINT_URL to " + s.URL},
		"a slash too many":          {"s3://typed/libs//a.jar", admin, `"libs/a.jar" exists`},
		"a slash too many, prefix":  {"s3://typed//libs/", admin, `"libs/" exists`},
		"refused slashes":           {"s3://typed/run//c.txt", admin, "two slashes"},
		"merged slashes":            {"s3://typed/run//c.txt", merging, "two slashes"},
	} {
		t.Run(name, func(t *testing.T) {
			err := resolveError(t, c.uri, c.secret)
			t.Log(err)
			assert.ErrorContains(t, err, c.words)
			assert.NotContains(t, err.Error(), "AWS_SECRET_ACCESS_KEY")
		})
	}
	s.Put(t, "typed", "odd/*[1].jar", []byte("literal"))
	assert.EqualValues(t, len("literal"), resolve(t, "s3://typed/odd/*[1].jar", admin).Blobs[0].Size)
}

func (s realServer) handshakes(t *testing.T) {
	s.MakeBucket(t, "secure")
	s.Put(t, "secure", "key", []byte("data"))
	const uri = "s3://secure/key"
	start := func(config *tls.Config) (address, ca string) {
		server := httptest.NewUnstartedServer(s.front(t, func(*http.Request) {}))
		server.TLS, server.Config.ErrorLog = config, log.New(io.Discard, "", 0)
		server.StartTLS()
		t.Cleanup(server.Close)
		block := &pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}
		return server.Listener.Addr().String(), string(pem.EncodeToMemory(block))
	}
	address, ca := start(nil)
	old, _ := start(&tls.Config{MinVersion: tls.VersionTLS10, MaxVersion: tls.VersionTLS11})
	mutual, _ := start(&tls.Config{ClientAuth: tls.RequireAnyClientCert})
	at := func(endpoint string) source.Secret { return with(s.Secret(), "AWS_ENDPOINT_URL", endpoint) }
	for name, c := range map[string]struct {
		secret       source.Secret
		words, wrong string
	}{
		"unknown CA":         {at(address), "ca.crt", "server is up"},
		"wrong name":         {with(at(strings.Replace(address, "127.0.0.1", "localhost", 1)), "ca.crt", ca), "is for another name", "ca.crt"},
		"old TLS":            {with(at(old), "ca.crt", ca), "TLS 1.2", "server is up"},
		"client certificate": {with(at(mutual), "ca.crt", ca), "client certificate", "server is up"},
		"HTTP to a TLS port": {at("http://" + address), "https://", "check the URI"},
	} {
		t.Run(name, func(t *testing.T) {
			err := resolveError(t, uri, c.secret)
			t.Log(err)
			assert.ErrorContains(t, err, c.words)
			assert.NotContains(t, err.Error(), c.wrong)
		})
	}
	for name, secret := range map[string]source.Secret{
		"unverified on request": with(at(address), "S3_VERIFY_SSL", "0"),
		"CA in capitals":        with(at(address), "CA.CRT", ca),
	} {
		t.Run(name, func(t *testing.T) { requireBytes(t, "data", open(t, uri, secret), resolve(t, uri, secret).Blobs[0]) })
	}
}

func TestTheBucketInTheEndpointsHost(t *testing.T) {
	for _, c := range [][2]string{
		{"AWS_ENDPOINT_URL=https://data.s3.eu-west-2.amazonaws.com", "https://data.s3.eu-west-2.amazonaws.com/key"},
		{"AWS_ENDPOINT_URL=https://s3.eu-west-2.amazonaws.com/data", "https://data.s3.eu-west-2.amazonaws.com/key"},
		{"AWS_ENDPOINT_URL=data.store.test S3_USE_VIRTUAL_BUCKET=true", "https://data.store.test/key"},
		{"AWS_ENDPOINT_URL=data.example.test", "https://data.example.test/data/key"},
	} {
		src := open(t, "s3://data/key", secretOf(c[0])).(*bucketSource)
		assert.Equal(t, c[1], src.url(src.Region, src.key).String())
	}

	// This server is played in memory, and takes the bucket from the host.
	server := &gateway{}
	server.put("dir/file", "data", longAgo)
	resolveAt := func(uri, pairs string) error {
		src := open(t, uri, secretOf(pairs))
		src.(*bucketSource).http.Transport = roundTripper(func(r *http.Request) *http.Response {
			recorder, routed := httptest.NewRecorder(), r.Clone(r.Context())
			if routed.URL.Path = "/bucket" + r.URL.Path; r.URL.Path != "/" {
				routed.URL.RawQuery = ""
			}
			server.ServeHTTP(recorder, routed)
			resp := recorder.Result()
			resp.Request = r
			return resp
		})
		_, err := src.Resolve(t.Context(), sourcetest.KeepAll)
		return err
	}
	bothWays(t, "another provider", func(t *testing.T, uri string) {
		const endpoint = "AWS_ENDPOINT_URL=https://bucket.store.test"
		requireFault(t, resolveAt(uri, endpoint), fault.InvalidSpec, "S3_USE_VIRTUAL_BUCKET=true")
		require.NoError(t, resolveAt(uri, endpoint+" S3_USE_VIRTUAL_BUCKET=true"))
	})
}

func TestRequesterPays(t *testing.T) {
	server := &gateway{}
	server.put("dir/file", "data", longAgo)
	secret := withKeys(serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Amz-Request-Payer") != "requester" || !strings.Contains(r.Header.Get("Authorization"), "x-amz-request-payer") {
			http.Error(w, "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>", http.StatusForbidden)
			return
		}
		server.ServeHTTP(w, r)
	}))
	bothWays(t, "pays", func(t *testing.T, uri string) {
		requireFault(t, resolveError(t, uri, secret), fault.AccessDenied, "AWS_REQUEST_PAYER=requester")
		paying := with(secret, "AWS_REQUEST_PAYER", "requester")
		requireBytes(t, "data", open(t, uri, paying), resolve(t, uri, paying).Blobs[0])
	})
}

func TestRefusalsNameTheirCause(t *testing.T) {
	for name, c := range map[string]struct {
		status                      int
		code, message, words, wrong string
	}{
		"clock":        {403, "RequestTimeTooSkewed", "", "1h0m", "Secret"},
		"region":       {400, "IllegalLocationConstraintException", "Wrong endpoint", "AWS_REGION", "check the URI"},
		"archived":     {403, "InvalidObjectState", "", "restore-object", "s3:GetObject"},
		"KMS":          {400, "KMS.DisabledException", "The key is disabled", `"The key is disabled"`, "check the URI"},
		"KMS policy":   {403, "AccessDenied", "not authorized to perform: kms:Decrypt", "kms:Decrypt", "s3:GetObject"},
		"closed":       {403, "AllAccessDisabled", "All access has been disabled", "All access has been disabled", "s3:GetObject"},
		"echoes a key": {400, "Odd", "AKIAHUNTER signed with hunter2, Signature=0123abcd", "signed with", "0123abcd"},
		"a proxy":      {403, "", "", "no S3 error", "signature"},
	} {
		t.Run(name, func(t *testing.T) {
			err := resolveError(t, "s3://bucket/key", withKeys(serve(t, func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Date", time.Now().Add(time.Hour+10*time.Second).UTC().Format(http.TimeFormat))
				w.WriteHeader(c.status)
				fmt.Fprintf(w, "<Error><Code>%s</Code><Message>%s</Message></Error>", c.code, c.message)
			})))
			t.Log(err)
			assert.ErrorContains(t, err, c.words)
			assert.NotContains(t, err.Error(), c.wrong)
			assert.NotContains(t, strings.ToLower(err.Error()), "hunter")
		})
	}
}

func TestACompressedRefusalIsRead(t *testing.T) {
	err := resolveError(t, "s3://bucket/key", serve(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Encoding", "gzip")
		w.WriteHeader(http.StatusNotFound)
		_, _ = w.Write(gzipped([]byte("<Error><Code>NoSuchBucket</Code></Error>")))
	}))
	requireFault(t, err, fault.NotFound, "NoSuchBucket")
}

func TestAnotherRegion(t *testing.T) {
	server := &gateway{}
	server.put("key", "data", longAgo)
	t.Run("named only in the message", func(t *testing.T) {
		resolve(t, "s3://bucket/key", withKeys(serve(t, func(w http.ResponseWriter, r *http.Request) {
			if strings.Contains(r.Header.Get("Authorization"), "/garage/") {
				server.ServeHTTP(w, r)
				return
			}
			http.Error(w, "<Error><Code>AuthorizationHeaderMalformed</Code>"+
				"<Message>the region 'us-east-1' is wrong; expecting 'garage'</Message></Error>", http.StatusBadRequest)
		})))
	})
	t.Run("at another endpoint", func(t *testing.T) {
		other := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "<Error><Code>AccessDenied</Code></Error>", http.StatusForbidden)
		}).Text("AWS_ENDPOINT_URL")
		secret := withKeys(serve(t, http.RedirectHandler(other+"/bucket/key", http.StatusTemporaryRedirect).ServeHTTP))
		requireFault(t, resolveError(t, "s3://bucket/key", secret), fault.AccessDenied, "redirected")
	})
}

// These sources are never built, so nothing is sent.
func TestASecretWithNoKnownKeyIsRefused(t *testing.T) {
	for pairs, found := range map[string]string{
		"": "no keys",
		"accesskey=hunter2 secretkey=hunter2 endpoint=store.test":             "accesskey, endpoint, secretkey",
		"credentials=hunter2 AWS_REGION=eu-west-1":                            "credentials",
		"AWS_ACCESS_KEY_ID= AWS_SECRET_ACCESS_KEY=":                           "AWS_ACCESS_KEY_ID (empty)",
		"AWS_ACCESS_KEY_ID=id AWS_SECRET_ACCESS_KEY=hunter2 endpoint=my.test": "endpoint",
	} {
		t.Run(found, func(t *testing.T) {
			_, err := build(t, "s3://bucket/key", secretOf(pairs))
			requireFault(t, err, fault.InvalidSpec, found)
			assert.ErrorContains(t, err, "AWS_ENDPOINT_URL")
			assert.NotContains(t, err.Error(), "hunter2")
		})
	}
	for _, pairs := range []string{
		"AWS_REGION=eu-west-1", "awsAnonymousCredential=true other=x", "aws_access_key_id=id aws_secret_access_key=key HF_ENDPOINT=hub.test",
	} {
		_, err := build(t, "s3://bucket/key", secretOf(pairs))
		assert.NoError(t, err, pairs)
	}
}
