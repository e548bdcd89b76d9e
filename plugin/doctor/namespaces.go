package doctor

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/addresses"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
	"github.com/jobcache/jobcache/plugin/agents"
)

// maxAliases limits how many ExternalName Services are followed, since they could form a cycle.
const maxAliases = 8

// namespaces lists the JobCaches whose sources are in another namespace. The controller does not check an idle
// JobCache, so its status may show no refusal. This check therefore examines each spec too, which also works before an
// upgrade.
func (d *doctor) namespaces(ctx context.Context) (string, error) {
	var list v1alpha1.JobCacheList
	err := d.Client.List(ctx, &list)
	if apierrors.IsForbidden(err) {
		err = d.Client.List(ctx, &list, client.InNamespace(d.Namespace))
	}
	if err != nil {
		return "", err
	}
	guard, err := d.readGuard(ctx)
	if err != nil && !apierrors.IsForbidden(err) {
		return "", err
	}
	var affected []string
	for _, jc := range list.Items {
		name := jc.Namespace + "/" + jc.Name
		if hosts := guard.refusedHosts(ctx, &jc); len(hosts) > 0 {
			affected = append(affected, name+" ("+strings.Join(hosts, ", ")+")")
		} else if slices.ContainsFunc(jc.Status.Conditions, refusedByNamespace) {
			affected = append(affected, name)
		}
	}
	if len(affected) > 0 {
		d.note(Warning, "JobCaches that use a pod or Service of another namespace: "+strings.Join(affected, ", "),
			"add that namespace to the chart's sources.namespaces, or move the source")
	}
	if guard == nil {
		return "no JobCache has been refused another namespace's pod or Service", nil
	}
	return "no JobCache names another namespace's pod or Service", nil
}

func refusedByNamespace(condition metav1.Condition) bool {
	return strings.Contains(condition.Message, "sources.namespaces")
}

// namespaceGuard reproduces the installed controller's rule on which namespaces a tenant may reach, from the
// controller's flags and its Secret.
type namespaceGuard struct {
	api     client.Client
	open    []string
	baseURI string
	network *source.Network
	// index is built only when a host turns out to be an IP address, since that lists every pod.
	index *addresses.Index
}

// readGuard returns nil if there is no controller, or if it lets every namespace be reached.
func (d *doctor) readGuard(ctx context.Context) (*namespaceGuard, error) {
	pods, err := agents.Pods(ctx, d.Client, "controller")
	if err != nil || len(pods) == 0 {
		return nil, err
	}
	newest := slices.MaxFunc(pods, func(a, b corev1.Pod) int {
		return a.CreationTimestamp.Compare(b.CreationTimestamp.Time)
	})
	flags := flagsOf(&newest)
	if slices.Contains(flags["--source-namespace"], addresses.AllNamespaces) {
		return nil, nil
	}
	var values corev1.Secret
	err = d.Client.Get(ctx, client.ObjectKey{Namespace: newest.Namespace, Name: "jobcache-sources"}, &values)
	if client.IgnoreNotFound(err) != nil {
		return nil, err
	}
	network, err := source.NewNetwork(source.Policy{Allow: flags["--allow"], Proxy: string(values.Data["proxy"])})
	if err != nil {
		return nil, err
	}
	guard := &namespaceGuard{api: d.Client, open: flags["--source-namespace"], baseURI: string(values.Data["baseURI"])}
	if given := flags["--base-uri"]; len(given) > 0 {
		guard.baseURI = given[0]
	}
	endpoints := schemes.Endpoints{}
	for _, endpoint := range flags["--endpoint"] {
		_ = endpoints.Set(endpoint) // The controller does not start with one that is malformed.
	}
	guard.network = network.For(&source.Tenant{Hosts: append(schemes.Hosts(guard.baseURI, "", nil), endpoints.Hosts()...)})
	return guard, nil
}

// refusedHosts returns the hosts in a JobCache's URIs and Secrets that its namespace may not reach.
func (g *namespaceGuard) refusedHosts(ctx context.Context, jc *v1alpha1.JobCache) []string {
	if g == nil {
		return nil
	}
	var items []v1alpha1.Item
	for _, file := range jc.Spec.Files {
		items = append(items, file.Item)
	}
	for _, archive := range jc.Spec.Archives {
		items = append(items, archive.Item)
	}
	base := cmp.Or(jc.Spec.BaseURI, g.baseURI)
	var hosts []string
	secrets := map[string]source.Secret{}
	for _, item := range items {
		if item.ServiceAccountName != "" { // The chart names its server.
			continue
		}
		var name string
		if item.SecretRef != nil {
			name = item.SecretRef.Name
		}
		if _, read := secrets[name]; !read && name != "" {
			var secret corev1.Secret
			// If the Secret cannot be read, the hosts in the URI are still checked.
			_ = g.api.Get(ctx, client.ObjectKey{Namespace: jc.Namespace, Name: name}, &secret)
			secrets[name] = source.NewSecret(secret.Data, secret.Annotations)
		}
		hosts = append(hosts, schemes.Hosts(item.URI, base, secrets[name])...)
	}
	slices.Sort(hosts)
	return slices.DeleteFunc(slices.Compact(hosts), func(host string) bool {
		return !g.refuses(ctx, jc.Namespace, host)
	})
}

func (g *namespaceGuard) refuses(ctx context.Context, tenant, host string) bool {
	addr, parseErr := netip.ParseAddr(host)
	if g.network.Exempts(host, addr) {
		return false
	}
	if parseErr == nil {
		return g.refusesAddress(ctx, tenant, addr)
	}
	for range maxAliases {
		service := g.service(ctx, tenant, host)
		if service == nil {
			return false
		}
		if service.Spec.Type != corev1.ServiceTypeExternalName {
			addr, _ := netip.ParseAddr(service.Spec.ClusterIP) // A headless Service has none.
			return service.Namespace != tenant && !slices.Contains(g.open, service.Namespace) &&
				!g.network.Exempts("", addr)
		}
		host = service.Spec.ExternalName
	}
	return false
}

func (g *namespaceGuard) refusesAddress(ctx context.Context, tenant string, addr netip.Addr) bool {
	if g.index == nil {
		var err error
		if g.index, err = addresses.Snapshot(ctx, g.api, g.open); err != nil {
			return false
		}
	}
	place, _ := g.index.Locate(ctx, source.Tenant{Namespace: tenant}, addr.Unmap())
	return place == source.PlaceForeign
}

// service returns the Service that a name like [POD.]SERVICE[.NAMESPACE[.svc[.DOMAIN]]] stands for, or nil.
func (g *namespaceGuard) service(ctx context.Context, tenant, host string) *corev1.Service {
	labels := strings.Split(strings.ToLower(host), ".")
	if at := slices.Index(labels, "svc"); at >= 2 {
		labels = labels[:at]
	}
	key := client.ObjectKey{Namespace: tenant, Name: labels[0]}
	switch n := len(labels); n {
	case 1:
	case 2, 3:
		key = client.ObjectKey{Namespace: labels[n-1], Name: labels[n-2]}
	default:
		return nil
	}
	var service corev1.Service
	if g.api.Get(ctx, key, &service) != nil {
		return nil
	}
	return &service
}
