package source

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/jobcache/jobcache/internal/fault"
)

// Loopback addresses stand for a cluster's.
const (
	outside, ofA, ofB, ofJobcache = "127.0.0.1", "127.0.1.1", "127.0.2.1", "127.0.3.1"
	unassigned, unanswered        = "127.0.4.1", "127.0.5.1"

	podResolvConf = "search jobcache.svc.k8s.test svc.k8s.test k8s.test corp.test\nnameserver 127.0.0.1\noptions ndots:5\n"
)

var zone = map[string]string{
	"minio.a.svc.k8s.test.":        ofA,
	"minio.b.svc.k8s.test.":        ofB,
	"minio.jobcache.svc.k8s.test.": ofJobcache,
	"alias.a.svc.k8s.test.":        ofB,
	"site.test.a.svc.k8s.test.":    ofA, // the pod "site" in the subdomain "test"
	"site.test.":                   outside,
	"files.corp.test.":             outside,
	"rebound.test.":                ofA,
	"many.test.":                   "127.0.6.1 127.0.6.2 127.0.6.3 127.0.6.4 127.0.6.5",
}

type namespacesByAddress map[string]string

func (m namespacesByAddress) Locate(_ context.Context, tenant Tenant, addr netip.Addr) (Place, error) {
	switch namespace := m[addr.String()]; {
	case addr.String() == unanswered:
		return "", errors.New("no answer")
	case addr.String() == unassigned:
		return PlaceUnassigned, nil
	case namespace == "":
		return PlaceOpen, nil
	case namespace == tenant.Namespace:
		return PlaceOwn, nil
	}
	return PlaceForeign, nil
}

// zoneResolver asks a DNS server on loopback that holds zone.
func zoneResolver(t *testing.T) *net.Resolver {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for buffer := make([]byte, 1500); ; {
			size, from, err := conn.ReadFrom(buffer)
			var message dnsmessage.Message
			if err != nil || message.Unpack(buffer[:size]) != nil {
				return
			}
			question := message.Questions[0]
			message.Response, message.Authoritative, message.Additionals = true, true, nil
			if ips, ok := zone[question.Name.String()]; !ok {
				message.RCode = dnsmessage.RCodeNameError
			} else if question.Type == dnsmessage.TypeA {
				for ip := range strings.FieldsSeq(ips) {
					message.Answers = append(message.Answers, dnsmessage.Resource{
						Header: dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class},
						Body:   &dnsmessage.AResource{A: netip.MustParseAddr(ip).As4()},
					})
				}
			}
			answer, _ := message.Pack()
			_, _ = conn.WriteTo(answer, from)
		}
	}()
	return &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("udp", conn.LocalAddr().String())
	}}
}

func inCluster(t *testing.T, policy Policy, tenant Tenant) *Network {
	policy.ResolvConf = []byte(podResolvConf)
	network := networkOf(t, policy).WithLocator(namespacesByAddress{ofA: "a", ofB: "b", ofJobcache: "jobcache"})
	if network.resolver = zoneResolver(t); network.proxy != nil {
		network.proxy.lookup = network.resolver.LookupNetIP
	}
	return network.For(&tenant)
}

func (s *server) port() string { return s.URL[strings.LastIndex(s.URL, ":"):] }

func TestWhatATenantReaches(t *testing.T) {
	a, publicA := Tenant{Namespace: "a"}, Tenant{Namespace: "a", Public: true}
	const foreign = "of another namespace"
	for name, c := range map[string]struct {
		tenant Tenant
		policy Policy
		// at is the address of the server that host should lead to.
		host, at string
		local    bool
		refusal  string
	}{
		"an outside address":            {tenant: a, host: outside, at: outside},
		"the node's search domain":      {tenant: a, host: "files", at: outside},
		"the chart's name for a server": {tenant: Tenant{Namespace: "a", FromChart: true}, host: "site.test", at: outside},
		"its own pod":                   {tenant: a, host: ofA, at: ofA, local: true},
		"its own short name":            {tenant: a, host: "minio", at: ofA, local: true},
		"the same in another":           {tenant: Tenant{Namespace: "b"}, host: "minio", at: ofB, local: true},
		"its own full name":             {tenant: a, host: "minio.a.svc.k8s.test.", at: ofA, local: true},
		"its own pod, like a site":      {tenant: a, host: "site.test", at: ofA, local: true},
		"a short name is not ours":      {tenant: Tenant{Namespace: "c"}, host: "minio", at: ofJobcache, refusal: "Service of the namespace c"},
		"another's pod":                 {tenant: a, host: ofB, at: ofB, refusal: foreign},
		"another's pod, mapped":         {tenant: a, host: "[::ffff:" + ofB + "]", at: ofB, refusal: foreign},
		"another's name":                {tenant: a, host: "minio.b", at: ofB, refusal: foreign},
		"another's name with svc":       {tenant: a, host: "minio.b.svc", at: ofB, refusal: foreign},
		"an alias of another's":         {tenant: a, host: "alias", at: ofB, refusal: foreign},
		"an unassigned address":         {tenant: a, host: unassigned, at: unassigned, refusal: "no pod has it"},
		"no answer":                     {tenant: a, host: unanswered, at: unanswered, refusal: "cannot tell"},
		"public: no name of its own":    {tenant: publicA, host: "site.test", at: outside},
		"public: not its own pod":       {tenant: publicA, host: "rebound.test", at: ofA, refusal: "share its bytes"},
		"public: an old pin":            {tenant: publicA, host: "minio.a.svc", at: ofA, local: true},
		"allowed by name":               {tenant: a, policy: Policy{Allow: []string{"*.b.svc"}}, host: "minio.b.svc", at: ofB},
		"allowed by range":              {tenant: a, policy: Policy{Allow: []string{"127.0.2.0/24"}}, host: ofB, at: ofB},
		"allowing all names no host":    {tenant: a, policy: Policy{Allow: []string{"*", "0.0.0.0/0"}}, host: "minio.b", at: ofB, refusal: foreign},
		"an allowed name as an alias":   {tenant: a, policy: Policy{Allow: []string{"alias"}}, host: "alias", at: ofB, refusal: foreign},
		"the base URI's host":           {tenant: Tenant{Namespace: "a", Hosts: []string{"minio.b.svc"}}, host: "minio.b", at: ofB},
		"denied by its full name":       {tenant: a, policy: Policy{Deny: []string{"*.svc.k8s.test"}}, host: "minio", at: ofA, refusal: "sources.deny"},
	} {
		t.Run(name, func(t *testing.T) {
			target, network := newServer(t, c.at), inCluster(t, c.policy, c.tenant)
			_, err := get(t, network, "http://"+c.host+target.port())
			if c.refusal != "" {
				require.ErrorContains(t, err, c.refusal)
				assert.Zero(t, target.connections.Load())
				return
			}
			require.NoError(t, err)
			assert.Equal(t, c.local, network.Local())
		})
	}
}

func TestARedirectIsJudgedForTheTenant(t *testing.T) {
	front, own, theirs := newServer(t, outside), newServer(t, ofA), newServer(t, ofB)
	to := func(s *server) string { return front.URL + "/?to=" + url.QueryEscape(s.URL) }

	network := inCluster(t, Policy{}, Tenant{Namespace: "a"})
	_, err := get(t, network, to(theirs))
	requireFault(t, err, fault.AddressDenied, "sources.namespaces")
	assert.False(t, network.Local())
	_, err = get(t, network, to(own))
	require.NoError(t, err)
	assert.True(t, network.Local())

	_, err = get(t, inCluster(t, Policy{}, Tenant{Namespace: "a", Public: true}), to(own))
	requireFault(t, err, fault.AddressDenied, "share its bytes")
	assert.EqualValues(t, 1, own.connections.Load())
	assert.Zero(t, theirs.connections.Load())
}

func TestTheTenantGuardHoldsBehindTheProxy(t *testing.T) {
	via, own := newForwarder(t), newServer(t, ofA)
	network := inCluster(t, Policy{Proxy: via.url}, Tenant{Namespace: "a"})
	for _, host := range []string{ofB, "minio.b.svc", "alias", "unknown.test/?to=http://minio.b"} {
		_, err := get(t, network, "http://"+host)
		requireFault(t, err, fault.AddressDenied, "sources.namespaces")
	}
	_, err := get(t, network, "http://missing.b.svc")
	requireFault(t, err, fault.SourceUnavailable, "does not resolve")
	_, err = get(t, network, "http://minio"+own.port())
	require.NoError(t, err)
	assert.EqualValues(t, 1, own.connections.Load(), "the proxy cannot resolve the tenant's short name")
	_, err = get(t, network, "http://intranet")
	require.NoError(t, err)
	assert.Equal(t, []string{"GET unknown.test ", "GET intranet "}, via.requests())

	asPod := newServer(t, ofB)
	network = inCluster(t, Policy{Proxy: asPod.URL}, Tenant{Namespace: "c"})
	_, err = get(t, network, "http://minio")
	requireFault(t, err, fault.SourceUnavailable, "does not resolve")
	_, err = get(t, network, "http://unknown.test")
	require.NoError(t, err, "the proxy itself is exempt")
}

func TestAShortNameInTheChartMayBeOurs(t *testing.T) {
	names := inCluster(t, Policy{}, Tenant{Namespace: "a", Hosts: []string{"minio"}}).searchNames("minio")
	assert.Equal(t, "minio.a.svc.k8s.test.", names[0].full)
	assert.Equal(t, "minio", names[len(names)-1].full)
}
