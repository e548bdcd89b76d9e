// Package addresses tracks which namespace each pod's and Service's address belongs to, so that a tenant cannot fetch
// from another tenant's pods. It watches all pods, because a field selector matches only a pod's first address.
package addresses

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/internal/source"
)

// AllNamespaces lets every tenant reach every namespace, if it is listed among the open ones.
const AllNamespaces = "*"

var errOutOfDate = errors.New("the controller's watch of pods and Services is broken")

// Index maps addresses to namespaces. It implements source.Locator.
type Index struct {
	api client.Reader
	// open lists the namespaces that every tenant may reach.
	open                  []string
	pods, services, nodes *watcher
}

// Watch returns once the Index is filled, and keeps it up to date until ctx ends.
func Watch(ctx context.Context, api client.WithWatch, open []string) (*Index, error) {
	index, err := Snapshot(ctx, api, open)
	if err == nil && !index.allOpen() {
		for _, kind := range []*watcher{index.pods, index.services, index.nodes} {
			go kind.run(ctx, api)
		}
	}
	return index, err
}

// Snapshot returns an Index of the cluster as it is now.
func Snapshot(ctx context.Context, api client.Reader, open []string) (*Index, error) {
	index := &Index{
		api: api, open: open,
		pods:     &watcher{table: newTable(), newList: func() client.ObjectList { return &corev1.PodList{} }},
		services: &watcher{table: newTable(), newList: func() client.ObjectList { return &corev1.ServiceList{} }},
		nodes:    &watcher{table: newTable(), newList: func() client.ObjectList { return &corev1.NodeList{} }},
	}
	if index.allOpen() {
		return index, nil
	}
	err := errors.Join(index.pods.list(ctx, api), index.services.list(ctx, api), index.nodes.list(ctx, api))
	if err != nil {
		return nil, err
	}
	return index, nil
}

func (x *Index) allOpen() bool { return slices.Contains(x.open, AllNamespaces) }

// Ranges returns a few prefixes that cover every pod and Service.
func (x *Index) Ranges() []netip.Prefix {
	if x.allOpen() {
		return nil
	}
	ranges := slices.Concat(x.pods.ranges(), x.services.ranges())
	slices.SortFunc(ranges, netip.Prefix.Compare)
	return slices.Compact(ranges)
}

// Locate says whether an address belongs to the tenant, to another namespace or to none. If a watch is broken and the
// address may be a pod's or a Service's, it waits for the watch to recover, and fails when ctx ends.
func (x *Index) Locate(ctx context.Context, tenant source.Tenant, addr netip.Addr) (source.Place, error) {
	if x.allOpen() {
		return source.PlaceOpen, nil
	}
	if !x.current() && source.Covers(x.Ranges(), addr) {
		current := func(context.Context) (bool, error) { return x.current(), nil }
		if wait.PollUntilContextCancel(ctx, 50*time.Millisecond, false, current) != nil {
			return "", errOutOfDate
		}
	}
	place := x.place(tenant.Namespace, addr)
	if services := x.services.owners(addr); len(services) > 0 && place != source.PlaceForeign {
		return x.placeOfEndpoints(ctx, tenant.Namespace, services[0], place)
	}
	return place, nil
}

func (x *Index) current() bool {
	return x.pods.isCurrent() && x.services.isCurrent() && x.nodes.isCurrent()
}

func (x *Index) place(tenant string, addr netip.Addr) source.Place {
	owners := append(x.pods.owners(addr), x.services.owners(addr)...)
	if len(owners) == 0 && x.mayBePodAddress(addr) {
		return source.PlaceUnassigned
	}
	place := source.PlaceOpen
	for _, holder := range owners {
		switch namespace := holder.namespace.Value(); {
		case slices.Contains(x.open, namespace):
		case namespace == tenant:
			place = source.PlaceOwn
		default:
			return source.PlaceForeign
		}
	}
	return place
}

// mayBePodAddress reports whether an address that no pod has in its status may nevertheless be in use by a pod.
func (x *Index) mayBePodAddress(addr netip.Addr) bool {
	if len(x.nodes.owners(addr)) > 0 {
		return false
	}
	if x.pods.justReleased(addr) {
		return true
	}
	// The first two addresses of a node's podCIDR belong to the node's tunnel and bridge. Some network plugins ignore
	// podCIDR, which may then overlap real hosts, so it counts only if one of the node's pods has an address in it.
	cidr, node := x.nodes.podCIDR(addr)
	return node != "" && cidr.Addr().Next().Less(addr) && x.pods.hasPodIn(node, cidr)
}

// placeOfEndpoints checks a Service's endpoints too, because a tenant who can write an EndpointSlice can point it at
// any pod. place is the result for the Service's own address.
func (x *Index) placeOfEndpoints(
	ctx context.Context, tenant string, service owner, place source.Place,
) (source.Place, error) {
	var list discoveryv1.EndpointSliceList
	err := x.api.List(ctx, &list, client.InNamespace(service.namespace.Value()),
		client.MatchingLabels{discoveryv1.LabelServiceName: service.name})
	if err != nil {
		return "", err
	}
	for _, slice := range list.Items {
		for _, endpoint := range slice.Endpoints {
			for _, text := range endpoint.Addresses {
				addr, err := netip.ParseAddr(text)
				if err != nil {
					continue // kube-proxy ignores it too.
				}
				// Ignore an unassigned endpoint. It is a pod that has just been deleted, and the others are still fine.
				switch x.place(tenant, addr.Unmap()) {
				case source.PlaceForeign:
					return source.PlaceForeign, nil
				case source.PlaceOwn:
					place = source.PlaceOwn
				}
			}
		}
	}
	return place, nil
}
