package hadoop

import (
	"net/http"
	"net/http/cookiejar"
	"slices"
	"strings"

	"github.com/jcmturner/gokrb5/v8/spnego"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// HTTPClient returns a guarded client for the cluster's web services. With a keytab it answers SPNEGO
// challenges, and keeps the cookie that spares it the next one.
func (c *Cluster) HTTPClient(config source.Config) (*http.Client, error) {
	client, err := config.Network.Client(config.Secret.Bytes("ca.crt"))
	if err != nil {
		return nil, err
	}
	if c.Kerberos != nil {
		client.Transport = spnegoTransport{kerberos: c.Kerberos, plain: http.Client{Transport: client.Transport}}
	}
	client.Jar, err = cookiejar.New(nil)
	return client, err
}

type spnegoTransport struct {
	kerberos *Kerberos
	plain    http.Client
}

func (n spnegoTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := n.plain.Transport.RoundTrip(req)
	if err != nil || !DemandsKerberos(resp) {
		return resp, err
	}
	_ = resp.Body.Close()
	again := req.Clone(req.Context())
	again.Header.Del("Cookie")
	if err := n.authorize(again); err != nil {
		return nil, err
	}
	if req.GetBody != nil {
		if again.Body, err = req.GetBody(); err != nil {
			return nil, err
		}
	}
	return n.plain.Transport.RoundTrip(again)
}

func (n spnegoTransport) authorize(req *http.Request) (err error) {
	defer Recover(&err, fault.AccessDenied, "the KDC gave a malformed ticket: check the kdc in the Secret's krb5.conf")
	withTicket, service, err := n.kerberos.Client(req.Context(), "HTTP/_HOST", strings.ToLower(req.URL.Hostname()))
	if err != nil {
		return err
	}
	if err := spnego.SetSPNEGOHeader(withTicket, req, service); err != nil {
		return n.kerberos.loginError(err)
	}
	return nil
}

func (n spnegoTransport) CloseIdleConnections() { n.plain.CloseIdleConnections() }

// DemandsKerberos reports whether resp is a SPNEGO challenge.
func DemandsKerberos(resp *http.Response) bool {
	challenges := resp.Header.Values("WWW-Authenticate")
	return resp.StatusCode == http.StatusUnauthorized && slices.ContainsFunc(challenges, func(challenge string) bool {
		return strings.HasPrefix(strings.ToLower(challenge), "negotiate")
	})
}
