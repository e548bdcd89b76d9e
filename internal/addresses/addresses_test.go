package addresses

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/envtest"
)

func TestMain(m *testing.M) {
	log.SetLogger(logr.Discard())
	envtest.Main(m)
}

// cluster makes objects with addresses. None is ever dialled.
type cluster struct {
	*testing.T
	api client.WithWatch
}

func (c cluster) pod(namespace string, change func(*corev1.Pod), addresses ...string) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, GenerateName: "p-"},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: "i"}}},
	}
	change(pod)
	require.NoError(c, c.api.Create(c.Context(), pod))
	change(pod) // Create drops the status.
	pod.Status.PodIP = addresses[0]
	for _, address := range addresses {
		pod.Status.PodIPs = append(pod.Status.PodIPs, corev1.PodIP{IP: address})
	}
	require.NoError(c, c.api.Status().Update(c.Context(), pod))
	return pod
}

func asIs(*corev1.Pod) {}

// service returns the address of a Service with one endpoint.
func (c cluster) service(namespace, endpoint string) string {
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, GenerateName: "s-"},
		Spec:       corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}, ExternalIPs: []string{"192.0.2.9"}},
	}
	require.NoError(c, c.api.Create(c.Context(), service))
	require.NoError(c, c.api.Create(c.Context(), &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: namespace, Name: service.Name, Labels: map[string]string{discoveryv1.LabelServiceName: service.Name},
		},
		AddressType: discoveryv1.AddressTypeIPv4, Endpoints: []discoveryv1.Endpoint{{Addresses: []string{endpoint}}},
	}))
	return service.Spec.ClusterIP
}

func (c cluster) await(index *Index, tenant, address string, want source.Place) {
	c.Helper()
	assert.EventuallyWithT(c, func(collect *assert.CollectT) {
		ctx, cancel := context.WithTimeout(c.Context(), time.Second)
		defer cancel()
		place, _ := index.Locate(ctx, source.Tenant{Namespace: tenant}, netip.MustParseAddr(address))
		assert.Equal(collect, want, place, address)
	}, time.Minute, 10*time.Millisecond)
}

func TestPlaces(t *testing.T) {
	c := cluster{t, envtest.Client(t)}
	own, other, open := envtest.Namespace(t), envtest.Namespace(t), envtest.Namespace(t)
	c.pod(own, asIs, "10.1.0.1", "fd00:1::1")
	index, err := Watch(t.Context(), c.api, []string{open})
	require.NoError(t, err)
	theirs := c.pod(other, asIs, "10.1.0.2", "fd00:1::2")
	c.pod(open, asIs, "10.1.0.3")
	c.pod(other, func(pod *corev1.Pod) { pod.Spec.HostNetwork = true }, "10.2.0.1")
	c.pod(other, func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodSucceeded }, "10.1.0.1")
	// The network plugin of the node "ignored" takes no notice of podCIDR.
	for _, node := range [][2]string{{"ignored", "10.4.0.0/24"}, {"n", "10.3.0.0/24"}} {
		require.NoError(t, c.api.Create(t.Context(), &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: node[0]}, Spec: corev1.NodeSpec{PodCIDR: node[1], PodCIDRs: node[1:]},
			Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "10.3.0.77"}}},
		}))
	}
	onNode := func(pod *corev1.Pod) { pod.Spec.NodeName = "n" }
	c.pod(own, onNode, "10.4.0.9")
	c.pod(own, onNode, "10.3.0.9")
	c.await(index, own, "10.3.0.2", source.PlaceUnassigned) // By now the index has seen every pod and node.

	for address, want := range map[string]source.Place{
		"10.1.0.1": source.PlaceOwn, "fd00:1::1": source.PlaceOwn,
		"10.1.0.2": source.PlaceForeign, "fd00:1::2": source.PlaceForeign,
		"10.1.0.3": source.PlaceOpen, "10.2.0.1": source.PlaceOpen, "192.0.2.9": source.PlaceOpen,
		"10.3.0.1": source.PlaceOpen, "10.3.0.77": source.PlaceOpen, "10.4.0.2": source.PlaceOpen,
		c.service(own, "10.1.0.1"):   source.PlaceOwn,
		c.service(own, "192.0.2.1"):  source.PlaceOwn,
		c.service(own, "10.1.0.2"):   source.PlaceForeign,
		c.service(other, "10.1.0.1"): source.PlaceForeign,
	} {
		c.await(index, own, address, want)
		if want != source.PlaceOpen {
			assert.True(t, source.Covers(index.Ranges(), netip.MustParseAddr(address)), address)
		}
	}

	require.NoError(t, c.api.Delete(t.Context(), theirs))
	c.await(index, other, "10.1.0.2", source.PlaceUnassigned)
	c.pod(own, asIs, "10.1.0.2")
	c.await(index, other, "10.1.0.2", source.PlaceForeign)

	all, err := Watch(t.Context(), c.api, []string{AllNamespaces})
	require.NoError(t, err)
	c.await(all, other, "10.1.0.1", source.PlaceOpen)
}

func TestABrokenWatchFailsClosedAndRecovers(t *testing.T) {
	c := cluster{t, envtest.Client(t)}
	own, other := envtest.Namespace(t), envtest.Namespace(t)
	gone := c.pod(own, asIs, "10.5.0.1")
	var up atomic.Bool
	index, err := Watch(t.Context(), interceptor.NewClient(c.api, interceptor.Funcs{
		Watch: func(ctx context.Context, api client.WithWatch, list client.ObjectList, options ...client.ListOption) (watch.Interface, error) {
			if !up.Load() {
				return nil, errors.New("the API server is down")
			}
			return api.Watch(ctx, list, options...)
		},
	}), nil)
	require.NoError(t, err)
	c.await(index, own, "10.5.0.2", "")
	c.await(index, own, "192.0.2.1", source.PlaceOpen)

	c.pod(other, asIs, "10.5.0.2")
	require.NoError(t, c.api.Delete(t.Context(), gone))
	up.Store(true)
	c.await(index, own, "10.5.0.2", source.PlaceForeign)
	c.await(index, own, "10.5.0.1", source.PlaceUnassigned)
}

func TestTheLargestClusterTakesLittleMemory(t *testing.T) {
	const pods = 150_000
	heap := func() int {
		runtime.GC()
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	before, all, now := heap(), newTable(), time.Now()
	addr := netip.MustParseAddr("10.0.0.0")
	for i := range pods {
		addr = addr.Next()
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: fmt.Sprint("n", i%1000), Name: fmt.Sprintf("%040d", i)}}
		pod.Status.PodIPs = []corev1.PodIP{{IP: addr.String()}}
		all.set(ownerOf(pod), prefixesOf(pod), now)
	}
	grown := heap() - before
	t.Logf("%d pods take %d MiB", pods, grown>>20)
	assert.Less(t, grown, 64<<20)
	assert.Len(t, all.ranges, 3)

	for holder := range all.byOwner {
		all.set(holder, nil, now)
	}
	all.set(owner{}, []netip.Prefix{netip.PrefixFrom(addr, 32)}, now.Add(2*releaseGrace))
	assert.Empty(t, all.released)
	assert.Len(t, all.byPrefix, 1)
	assert.Len(t, all.ranges, 1)
}
