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
		client.Transport = negotiator{kerberos: c.Kerberos, plain: http.Client{Transport: client.Transport}}
	}
	client.Jar, err = cookiejar.New(nil)
	return client, err
}

type negotiator struct {
	kerberos *Kerberos
	plain    http.Client
}

func (n negotiator) RoundTrip(req *http.Request) (*http.Response, error) {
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

func (n negotiator) authorize(req *http.Request) (err error) {
	defer Recover(&err, fault.AccessDenied, "the KDC gave a malformed ticket: check the kdc in the Secret's krb5.conf")
	holder, service, err := n.kerberos.Client(req.Context(), "HTTP/_HOST", strings.ToLower(req.URL.Hostname()))
	if err != nil {
		return err
	}
	if err := spnego.SetSPNEGOHeader(holder, req, service); err != nil {
		return n.kerberos.refused(err)
	}
	return nil
}

func (n negotiator) CloseIdleConnections() { n.plain.CloseIdleConnections() }

// DemandsKerberos reports whether resp is a SPNEGO challenge.
func DemandsKerberos(resp *http.Response) bool {
	return resp.StatusCode == http.StatusUnauthorized && slices.ContainsFunc(resp.Header.Values("WWW-Authenticate"), func(challenge string) bool {
		return strings.HasPrefix(strings.ToLower(challenge), "negotiate")
	})
}
