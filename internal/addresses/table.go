package addresses

import (
	"maps"
	"net/netip"
	"slices"
	"time"
	"unique"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/internal/job"
)

// releaseGrace is how long an address counts as unassigned after its pod is deleted. The pod may run a little longer,
// or another pod may get the address before kubelet reports that.
const releaseGrace = 5 * time.Minute

// owner is a pod, a Service or a Node.
type owner struct {
	namespace unique.Handle[string]
	name      string
	// node is set for a pod.
	node unique.Handle[string]
}

func ownerOf(object client.Object) owner {
	holder := owner{namespace: unique.Make(object.GetNamespace()), name: object.GetName()}
	if pod, ok := object.(*corev1.Pod); ok {
		holder.node = unique.Make(pod.Spec.NodeName)
	}
	return holder
}

// table holds the addresses of all objects of one kind. It keeps nothing else about them, to save memory.
type table struct {
	byOwner map[owner][]netip.Prefix
	// byPrefix can have several owners for a prefix, because a pod may get an address before the previous pod is known
	// to have ended.
	byPrefix map[netip.Prefix][]owner
	// lengths and ranges count the prefixes by their length, and by the range that they lie in.
	lengths map[int]int
	ranges  map[netip.Prefix]int

	// released has the time at which each recently freed address lost its last owner.
	released  map[netip.Prefix]time.Time
	lastSweep time.Time
}

func newTable() *table {
	return &table{
		byOwner: map[owner][]netip.Prefix{}, byPrefix: map[netip.Prefix][]owner{},
		lengths: map[int]int{}, ranges: map[netip.Prefix]int{}, released: map[netip.Prefix]time.Time{},
	}
}

// set replaces an owner's addresses.
func (t *table) set(holder owner, prefixes []netip.Prefix, now time.Time) {
	if slices.Equal(t.byOwner[holder], prefixes) {
		return
	}
	for _, prefix := range t.byOwner[holder] {
		t.count(prefix, -1)
		t.byPrefix[prefix] = slices.DeleteFunc(t.byPrefix[prefix], func(other owner) bool { return other == holder })
		if len(t.byPrefix[prefix]) == 0 {
			delete(t.byPrefix, prefix)
			t.released[prefix] = now
		}
	}
	delete(t.byOwner, holder)
	for _, prefix := range prefixes {
		t.count(prefix, 1)
		t.byOwner[holder] = prefixes
		t.byPrefix[prefix] = append(t.byPrefix[prefix], holder)
	}
	if now.Sub(t.lastSweep) > releaseGrace {
		t.lastSweep = now
		maps.DeleteFunc(t.released, func(_ netip.Prefix, at time.Time) bool { return now.Sub(at) > releaseGrace })
	}
}

func (t *table) count(prefix netip.Prefix, change int) {
	add(t.lengths, prefix.Bits(), change)
	add(t.ranges, rangeOf(prefix), change)
}

func add[K comparable](counts map[K]int, key K, change int) {
	counts[key] += change
	if counts[key] == 0 {
		delete(counts, key)
	}
}

// rangeOf widens a prefix to /16, or /48 for IPv6, so that a few ranges cover the cluster's present and future pods.
func rangeOf(prefix netip.Prefix) netip.Prefix {
	bits := 48
	if prefix.Addr().Is4() {
		bits = 16
	}
	return netip.PrefixFrom(prefix.Addr(), min(bits, prefix.Bits())).Masked()
}

// owners returns the objects that have exactly this address.
func (t *table) owners(addr netip.Addr) []owner {
	return slices.Clone(t.byPrefix[netip.PrefixFrom(addr, addr.BitLen())])
}

// podCIDR returns the podCIDR that contains addr, and the name of its node. The name is empty if there is none.
func (t *table) podCIDR(addr netip.Addr) (cidr netip.Prefix, node string) {
	for bits := range t.lengths {
		if prefix, err := addr.Prefix(bits); err == nil && !prefix.IsSingleIP() && len(t.byPrefix[prefix]) > 0 {
			return prefix, t.byPrefix[prefix][0].name
		}
	}
	return netip.Prefix{}, ""
}

// hasPodIn reports whether a pod of node has an address in cidr.
func (t *table) hasPodIn(node string, cidr netip.Prefix) bool {
	handle := unique.Make(node)
	for holder, prefixes := range t.byOwner {
		if holder.node == handle && slices.ContainsFunc(prefixes, cidr.Overlaps) {
			return true
		}
	}
	return false
}

func (t *table) justReleased(addr netip.Addr, now time.Time) bool {
	return now.Sub(t.released[netip.PrefixFrom(addr, addr.BitLen())]) < releaseGrace
}

// prefixesOf returns an object's addresses. For a Node it also returns the podCIDRs.
func prefixesOf(object client.Object) (prefixes []netip.Prefix) {
	var texts []string
	switch object := object.(type) {
	case *corev1.Pod:
		// A finished pod's status still shows its address, which another pod may have by now.
		if !object.Spec.HostNetwork && !job.Finished(object) {
			for _, ip := range object.Status.PodIPs {
				texts = append(texts, ip.IP)
			}
		}
	case *corev1.Service:
		// Leave out the external addresses, since a tenant can set those to anything.
		texts = object.Spec.ClusterIPs
	case *corev1.Node:
		texts = slices.Clone(object.Spec.PodCIDRs)
		for _, address := range object.Status.Addresses {
			texts = append(texts, address.Address)
		}
	}
	for _, text := range texts {
		if addr, err := netip.ParseAddr(text); err == nil {
			prefixes = append(prefixes, netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()))
		} else if prefix, err := netip.ParsePrefix(text); err == nil {
			prefixes = append(prefixes, prefix.Masked())
		}
	}
	return prefixes
}
