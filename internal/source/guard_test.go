package source

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
)

func networkOf(t *testing.T, policy Policy) *Network {
	t.Helper()
	network, err := NewNetwork(policy)
	require.NoError(t, err)
	return network
}

// Nothing is dialled here: the guard only judges the addresses that it is told.
func TestGuardPredicate(t *testing.T) {
	local := Policy{Deny: []string{"127.0.0.0/8", "::1", "169.254.0.0/16", "fe80::/10"}}
	listed := Policy{Allow: []string{" *.Example.org ", "bücher.test", "10.0.0.0/8"}, Deny: []string{"vault.example.org", "::ffff:10.9.0.0/112"}}
	const admitted, denied, unlisted = "", "sources.deny", "sources.allow"
	for _, c := range []struct {
		policy           Policy
		host, addr, want string
	}{
		{Policy{}, "localhost", "127.0.0.1", admitted},
		{local, "example.org", "192.0.2.1", admitted},
		{local, "minio.svc", "10.0.0.1", admitted},
		{local, "example.org", "127.9.9.9", denied},
		{local, "example.org", "169.254.1.1", denied},
		{local, "example.org", "::ffff:169.254.1.1", denied},
		{local, "example.org", "fe80::1%eth0", denied},
		{local, "::1", "::1", denied},
		{local, "0.0.0.0", "0.0.0.0", denied},
		{local, "::", "::", denied},
		{listed, "a.b.EXAMPLE.org.", "192.0.2.1", admitted},
		{listed, "xn--bcher-kva.test", "192.0.2.1", admitted},
		{listed, "other.test", "10.1.1.1", admitted},
		{listed, "example.org", "192.0.2.1", unlisted},
		{listed, "notexample.org", "192.0.2.1", unlisted},
		{listed, "a.example.org.other.test", "192.0.2.1", unlisted},
		{listed, "Vault.example.org.", "10.1.1.1", denied},
		{listed, "a.example.org", "10.9.0.1", denied},
		{Policy{Allow: []string{"example.org"}}, "192.0.2.1", "192.0.2.1", unlisted},
	} {
		g := networkOf(t, c.policy).guard
		err := g.checkName(c.host)
		if err == nil {
			err = g.checkAddr(c.host, netip.MustParseAddr(c.addr))
		}
		if c.want == admitted {
			assert.NoError(t, err, c)
		} else {
			requireFault(t, err, fault.AddressDenied, c.want)
		}
	}
}

func TestHostsThatOnlyLookLikeAddresses(t *testing.T) {
	for _, host := range []string{"", "127.1", "2130706433", "0x7f000001", "0177.0.0.1"} {
		requireFault(t, guard{}.checkName(host), fault.InvalidSpec, "neither a host name nor an IP address")
	}
}

func TestBadPoliciesNameTheValue(t *testing.T) {
	for text, policy := range map[string]Policy{
		`sources.allow: "https://example.org"`: {Allow: []string{"https://example.org"}},
		`sources.allow: "example.org:443"`:     {Allow: []string{"example.org:443"}},
		`sources.deny: "10.0.*.*"`:             {Deny: []string{"10.0.*.*"}},
		`sources.deny: "10.0.0.0/33"`:          {Deny: []string{"10.0.0.0/33"}},
		`sources.deny: ""`:                     {Deny: []string{""}},
		"sources.caBundle":                     {CABundle: []byte("/etc/ssl/ca.pem")},
		"sources.proxy":                        {Proxy: "ftp://user:hush@proxy"},
	} {
		_, err := NewNetwork(policy)
		requireFault(t, err, fault.Internal, text)
	}
}
