package source

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// clusterDNS is how pods complete names. It is zero outside a pod.
type clusterDNS struct {
	// serviceZone is like svc.cluster.local.
	serviceZone string
	// search is the search list without its first domain, which is that of the pod's own namespace.
	search []string
	ndots  int
}

func parseResolvConf(text []byte) clusterDNS {
	var search []string
	ndots := 1
	for line := range strings.Lines(string(text)) {
		switch fields := strings.Fields(line); {
		case len(fields) < 2:
		case fields[0] == "search":
			search = fields[1:]
		case fields[0] == "options":
			for _, option := range fields[1:] {
				if value, ok := strings.CutPrefix(option, "ndots:"); ok {
					ndots, _ = strconv.Atoi(value) // As in the system's resolver, a malformed value counts as 0.
				}
			}
		}
	}
	search = slices.DeleteFunc(search, func(domain string) bool { return domain == "." })
	for i := range search {
		search[i] = canonicalName(search[i])
	}
	if len(search) == 0 {
		return clusterDNS{}
	}
	_, zone, _ := strings.Cut(search[0], ".")
	if !strings.HasPrefix(zone, "svc.") {
		return clusterDNS{}
	}
	return clusterDNS{serviceZone: zone, search: search[1:], ndots: ndots}
}

// dnsName is one way to complete a host's name.
type dnsName struct {
	// host is as the tenant wrote it, and full is what to look up.
	host, full string
	// relative is set if the tenant's namespace completed it, so that it means something else in another.
	relative bool
}

// aliases returns the ways in which a pod of any namespace could write a name.
func (d clusterDNS) aliases(name dnsName) []string {
	aliases := []string{name.host}
	if service, ok := strings.CutSuffix(canonicalName(name.full), "."+d.serviceZone); ok {
		aliases = append(aliases, service, service+".svc", service+"."+d.serviceZone)
	}
	return aliases
}

// searchNames returns the names that a pod of the tenant's namespace would try for host, in order.
func (n *Network) searchNames(host string) []dnsName {
	asWritten := dnsName{host: host, full: host} // The system's resolver completes it in our own namespace.
	_, err := netip.ParseAddr(host)
	complete := err == nil || strings.HasSuffix(host, ".") || canonicalName(host) == "localhost"
	if n.tenant == nil || n.dns.serviceZone == "" || complete {
		return []dnsName{asWritten}
	}
	var names []dnsName
	if !n.tenant.Public && !n.tenant.FromChart {
		inNamespace := host + "." + n.tenant.Namespace + "." + n.dns.serviceZone + "."
		names = append(names, dnsName{host: host, full: inNamespace, relative: true})
	}
	for _, domain := range n.dns.search {
		names = append(names, dnsName{host: host, full: host + "." + domain + "."})
	}
	absolute := dnsName{host: host, full: host + "."}
	if strings.Count(host, ".") >= n.dns.ndots {
		names = slices.Insert(names, 0, absolute)
	} else {
		names = append(names, absolute)
	}
	if n.namedByChart(host) { // The chart may name a Service that is installed beside jobcache.
		names = append(names, asWritten)
	}
	return names
}

// search calls try with each completion of host, until one resolves.
func (n *Network) search(ctx context.Context, host string, try func(dnsName) error) (err error) {
	names := n.searchNames(host)
	for _, name := range names {
		err = try(name)
		if _, unresolved := errors.AsType[*net.DNSError](err); !unresolved || ctx.Err() != nil {
			return err
		}
	}
	if len(names) > 1 && !strings.Contains(host, ".") {
		return fmt.Errorf("%w; a short name stands for a Service of the namespace %s", err, n.tenant.Namespace)
	}
	return err
}
