package source

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/jobcache/jobcache/internal/fault"
)

// Tenant is the namespace for which a source is reached. The controller sends it to agents as JSON.
type Tenant struct {
	Namespace string `json:"namespace"`
	// Public is set when filling an entry that all namespaces share. Then only what all of them may reach is dialled.
	Public bool `json:"public,omitempty"`
	// FromChart is set if the chart, and not the tenant, chose the server. Its name is then not completed with the
	// tenant's namespace, where the tenant could give it to a Service of its own.
	FromChart bool `json:"fromChart,omitempty"`
	// Hosts are named by the chart, beside those in Policy, and so are open to every namespace.
	Hosts []string `json:"hosts,omitempty"`
	// Ranges cover the addresses of all pods and Services, and may cover others.
	Ranges []netip.Prefix `json:"ranges,omitempty"`
}

// Place says which namespace an address belongs to, relative to one tenant.
type Place string

// The places. Their text is part of the broker's protocol.
const (
	// PlaceOpen is an address that every tenant may reach: one that is not a pod's or a Service's, or one in a
	// namespace that the chart's sources.namespaces lists.
	PlaceOpen Place = "Open"
	// PlaceOwn is a pod or Service of the tenant's namespace.
	PlaceOwn Place = "Own"
	// PlaceForeign is a pod or Service of another namespace.
	PlaceForeign Place = "Foreign"
	// PlaceUnassigned is an address for pods that no pod has reported. One that is starting may already use it.
	PlaceUnassigned Place = "Unassigned"
)

// Locator finds the place of an address.
type Locator interface {
	Locate(ctx context.Context, tenant Tenant, addr netip.Addr) (Place, error)
}

// tenantState is a Tenant, and what one source has dialled for it.
type tenantState struct {
	Tenant
	firstHost atomic.Pointer[string]
	local     atomic.Bool
}

// WithLocator returns a copy of n that asks locator about the addresses of tenants' sources.
func (n *Network) WithLocator(locator Locator) *Network {
	located := *n
	located.locator = locator
	return &located
}

// For returns a copy of n for one source of a tenant. It resolves names as the tenant's pods do, and
// keeps out of other namespaces. A nil tenant gives n itself.
func (n *Network) For(tenant *Tenant) *Network {
	if tenant == nil {
		return n
	}
	confined := *n
	confined.tenant = &tenantState{Tenant: *tenant}
	return &confined
}

// Local reports whether a Network from For has used an address or a name in the tenant's own namespace.
// What came from there must not be shared with other namespaces.
func (n *Network) Local() bool { return n.tenant != nil && n.tenant.local.Load() }

// admit checks one address that a host's name resolved to.
func (n *Network) admit(ctx context.Context, name dnsName, addr netip.Addr) error {
	if err := n.guard.checkAddr(name.host, addr); err != nil || n.tenant == nil {
		return err
	}
	if n.guard.deny.hasName(canonicalName(name.full)) {
		return deniedError(name.host)
	}
	tenant := n.tenant
	tenant.firstHost.CompareAndSwap(nil, &name.host)
	if name.relative {
		tenant.local.Store(true)
	}
	if n.exempt(name, addr) {
		return nil
	}
	place, err := n.locate(ctx, addr)
	switch {
	case err != nil || place == PlaceOpen:
		return err
	case place == PlaceOwn && (!tenant.Public || n.startedInOwnNamespace(name)):
		tenant.local.Store(true)
		return nil
	case place == PlaceOwn:
		return fault.New(fault.AddressDenied, "%s is a pod or Service of this namespace, but the item's source is open to "+
			"all namespaces, so they share its bytes: name that pod or Service in the URI, or ask the cluster's "+
			"administrator to add this namespace to the chart's sources.namespaces", hostAndAddr(name.host, addr))
	case place == PlaceUnassigned:
		return fault.New(fault.SourceUnavailable, "%s is an address for pods, but no pod has it now: wait for the "+
			"pod to start, or if it is another kind of host, have it named in the chart's sources.allow",
			hostAndAddr(name.host, addr))
	}
	return otherNamespaceError(hostAndAddr(name.host, addr))
}

func (n *Network) locate(ctx context.Context, addr netip.Addr) (Place, error) {
	if n.locator == nil {
		return "", fault.New(fault.Internal, "a tenant's network has no locator")
	}
	place, err := n.locator.Locate(ctx, n.tenant.Tenant, canonicalAddr(addr))
	if err != nil {
		return "", fault.New(fault.SourceUnavailable, "cannot tell whether %s belongs to another namespace (%w): "+
			"check that the jobcache controller and the API server are up", addr, err)
	}
	return place, nil
}

// exempt reports whether the chart itself names a host. A tenant can point a name in its own namespace
// anywhere, so such a name is never exempt.
func (n *Network) exempt(name dnsName, addr netip.Addr) bool {
	return n.named.hasAddr(addr) || !name.relative && slices.ContainsFunc(n.dns.aliases(name), n.namedByChart)
}

func (n *Network) namedByChart(host string) bool {
	host = canonicalName(host)
	return n.named.hasName(host) ||
		slices.ContainsFunc(n.tenant.Hosts, func(h string) bool { return canonicalName(h) == host })
}

// startedInOwnNamespace reports whether a source's first host is plainly the tenant's own. A check makes such an item
// private, but pins from before the namespace guard have it as public, and their jobs must read on.
// No other namespace's check of that host succeeds, so none gets the entry's key.
func (n *Network) startedInOwnNamespace(name dnsName) bool {
	if n.tenant.local.Load() {
		return true
	}
	_, err := netip.ParseAddr(name.host)
	inZone := strings.HasSuffix(canonicalName(name.full), "."+n.tenant.Namespace+"."+n.dns.serviceZone)
	return *n.tenant.firstHost.Load() == name.host && (err == nil || inZone)
}

func otherNamespaceError(host string) error {
	return fault.New(fault.AddressDenied, "%s is a pod or Service of another namespace: use one of this namespace, "+
		"or ask the cluster's administrator to add that namespace to the chart's sources.namespaces", host)
}

// Exempts reports whether the chart itself names a host, so that every namespace may reach it.
// addr is one of the host's addresses, or the zero Addr. n must come from For.
func (n *Network) Exempts(host string, addr netip.Addr) bool {
	return n.exempt(dnsName{host: host, full: host}, addr)
}

// Covers reports whether addr lies in one of ranges.
func Covers(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(prefix netip.Prefix) bool { return prefix.Contains(addr) })
}
