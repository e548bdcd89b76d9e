package revision

import (
	"context"
	"net/netip"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// tenant describes a namespace to the address guard. public is true when reading an item that all namespaces share.
func (r *Resolver) tenant(namespace string, public bool) *source.Tenant {
	return &source.Tenant{
		Namespace: namespace, Public: public, Ranges: r.Addresses.Ranges(),
		Hosts: append(schemes.Hosts(r.BaseURI, "", nil), r.Endpoints.Hosts()...),
	}
}

// Locate tells an agent whether an address that it is about to dial belongs to the namespace, to another or to none.
func (a *Access) Locate(ctx context.Context, namespace string, addr netip.Addr) (source.Place, error) {
	return a.resolver.Addresses.Locate(ctx, source.Tenant{Namespace: namespace}, addr)
}
