// Package registry runs the distribution project's container registry for a test, and pushes artifacts to it.
package registry

import (
	"cmp"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/bcrypt"
	"k8s.io/client-go/util/cert"

	"github.com/jobcache/jobcache/test/daemon"
	"github.com/jobcache/jobcache/test/need"
)

// Options says how to run the registry. The zero value gives TLS and a password, on loopback.
type Options struct {
	// Host is the IP address to listen on, at a free port. The default is 127.0.0.1.
	Host string
	// Anonymous lets anyone pull and push.
	Anonymous bool
	PlainHTTP bool
}

// Registry is a running registry.
type Registry struct {
	// Address is the host and port, as in oci://Address/repository:tag.
	Address string
	// Username and Password are empty if it is anonymous.
	Username, Password string
	// CA is PEM, and empty for plain HTTP.
	CA []byte

	client *http.Client
}

// Start runs the docker-registry on PATH until the test, or its process, ends.
func Start(t testing.TB, options Options) *Registry {
	t.Helper()
	program, dir, host := need.Program(t, "docker-registry"), t.TempDir(), cmp.Or(options.Host, "127.0.0.1")
	write := func(name string, data []byte) string {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
		return filepath.Join(dir, name)
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	require.NoError(t, err)
	r := &Registry{Address: listener.Addr().String()}

	type object = map[string]any
	web, scheme, roots := object{"addr": r.Address, "secret": rand.Text(), "relativeurls": true}, "http", x509.NewCertPool()
	config := object{
		"version": "0.1",
		"http":    web,
		"log":     object{"level": "error", "accesslog": object{"disabled": true}},
		"storage": object{"filesystem": object{"rootdirectory": filepath.Join(dir, "data")}, "delete": object{"enabled": true}},
	}
	if !options.PlainHTTP {
		var key []byte
		r.CA, key, err = cert.GenerateSelfSignedCertKey(host, nil, nil)
		require.NoError(t, err)
		require.True(t, roots.AppendCertsFromPEM(r.CA))
		web["tls"], scheme = object{"certificate": write("tls.crt", r.CA), "key": write("tls.key", key)}, "https"
	}
	if !options.Anonymous {
		r.Username, r.Password = "tester", rand.Text()
		hash, err := bcrypt.GenerateFromPassword([]byte(r.Password), bcrypt.MinCost)
		require.NoError(t, err)
		htpasswdFile := write("htpasswd", fmt.Appendf(nil, "%s:%s\n", r.Username, hash))
		config["auth"] = object{"htpasswd": object{"realm": "test", "path": htpasswdFile}}
	}
	r.client = &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}
	t.Cleanup(r.client.CloseIdleConnections)
	text, err := json.Marshal(config)
	require.NoError(t, err)

	require.NoError(t, listener.Close())
	cmd := exec.Command(program, "serve", write("config.json", text))
	cmd.Env = []string{"OTEL_TRACES_EXPORTER=none"} // Version 3 would send traces.
	daemon.Run(t, cmd, func() bool {
		resp, err := r.client.Get(scheme + "://" + r.Address + "/")
		return err == nil && resp.Body.Close() == nil
	})
	return r
}

// Anonymous is the data of a Secret that reaches the registry, with no login.
func (r *Registry) Anonymous() map[string][]byte {
	if r.CA == nil {
		return map[string][]byte{"OCI_PLAIN_HTTP": []byte("true")}
	}
	return map[string][]byte{"ca.crt": r.CA}
}

// Secret is the data of a pull secret for the registry.
func (r *Registry) Secret() map[string][]byte {
	secret := r.Anonymous()
	if r.Username != "" {
		login := base64.StdEncoding.EncodeToString([]byte(r.Username + ":" + r.Password))
		secret[".dockerconfigjson"] = fmt.Appendf(nil, `{"auths":{%q:{"auth":%q}}}`, r.Address, login)
	}
	return secret
}
