//go:build bench

package scale

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers"
	"github.com/jobcache/jobcache/controllers/inject"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/entryobject"
	"github.com/jobcache/jobcache/test/daemon"
	"github.com/jobcache/jobcache/test/envtest"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/origin"
)

const (
	ownNamespace = "jobcache"
	namespace    = metav1.NamespaceDefault
	loopback     = "127.0.0.1"

	// Each dataset is some files, and one node in warmEvery holds them.
	filesPerDataset = 2
	warmEvery       = 10
	// clients is how many requests the benchmark has under way as it creates objects.
	clients  = 16
	patience = 15 * time.Minute
)

var agentAccount = &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: ownNamespace, Name: "jobcache-agent"}}

// cluster is a real control plane, with nodes that are only objects.
type cluster struct {
	api        client.WithWatch
	kubeconfig string
	// port is the controller's.
	port     int
	caBundle []byte
	datasets [][]content.Entry
	nodes    int
	// tokens holds each node's agent's token.
	tokens sync.Map
}

func startCluster(b *testing.B, datasets, schedulerQPS int) *cluster {
	scheme, err := controllers.Scheme()
	require.NoError(b, err)
	restConfig := envtest.Config(b)
	restConfig.QPS = -1
	c := &cluster{kubeconfig: filepath.Join(b.TempDir(), "kubeconfig")}
	c.api, err = client.NewWithWatch(restConfig, client.Options{Scheme: scheme})
	require.NoError(b, err)
	require.NoError(b, os.WriteFile(c.kubeconfig, envtest.Environment(b).KubeConfig, 0o600))
	listener, err := net.Listen("tcp", loopback+":0")
	require.NoError(b, err)
	c.port = listener.Addr().(*net.TCPAddr).Port
	require.NoError(b, listener.Close())

	daemon.Run(b, exec.Command(need.Program(b, "kube-scheduler"), "--kubeconfig", c.kubeconfig, "--leader-elect=false", "--secure-port=0",
		fmt.Sprint("--kube-api-qps=", schedulerQPS), fmt.Sprint("--kube-api-burst=", 2*schedulerQPS)), func() bool { return true })
	webhook := c.install(b)
	running := c.startController(b)
	defer running.stop(b)
	c.addDatasets(b, datasets)
	require.NoError(b, c.api.Get(b.Context(), client.ObjectKeyFromObject(webhook), webhook))
	c.caBundle = webhook.Webhooks[0].ClientConfig.CABundle
	return c
}

func (c *cluster) url(path string) string {
	return fmt.Sprintf("https://%s:%d%s", loopback, c.port, path)
}

// install creates the chart's webhook, pointed at loopback.
func (c *cluster) install(b *testing.B) *admissionv1.MutatingWebhookConfiguration {
	rendered, err := exec.Command(need.Program(b, "helm"), "template", "jobcache", "../../charts/jobcache",
		"--namespace", ownNamespace, "--show-only", "templates/webhook.yaml").Output()
	require.NoError(b, err)
	secret, webhook := &corev1.Secret{}, &admissionv1.MutatingWebhookConfiguration{}
	decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(rendered))
	require.NoError(b, decoder.Decode(secret))
	require.NoError(b, decoder.Decode(webhook))
	webhook.Webhooks[0].ClientConfig = admissionv1.WebhookClientConfig{URL: new(c.url(inject.Path))}
	for _, object := range []client.Object{&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: ownNamespace}}, agentAccount, secret, webhook} {
		require.NoError(b, c.api.Create(b.Context(), object))
	}
	return webhook
}

// jobCacheName names one of a dataset's two JobCaches.
func jobCacheName(dataset int, strategy v1alpha1.PlacementStrategy) string {
	if strategy == v1alpha1.NoPreference {
		return fmt.Sprint("anywhere-", dataset)
	}
	return fmt.Sprint("data-", dataset)
}

func nodeName(index int) string { return fmt.Sprint("node-", index) }

func (c *cluster) addDatasets(b *testing.B, count int) {
	server, err := origin.Start(loopback + ":0")
	require.NoError(b, err)
	b.Cleanup(server.Down)
	parallel(b, 2*count, func(i int) error {
		dataset, strategy := i/2, []v1alpha1.PlacementStrategy{v1alpha1.SoftAffinity, v1alpha1.NoPreference}[i%2]
		jc := &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: jobCacheName(dataset, strategy)}}
		jc.Spec.Placement.Strategy = strategy
		for file := range filesPerDataset {
			path := fmt.Sprintf("warehouse/dataset-%d/part-%d", dataset, file)
			if i%2 == 0 {
				server.Put(path, []byte(path))
			}
			jc.Spec.Files = append(jc.Spec.Files, v1alpha1.File{Item: v1alpha1.Item{URI: server.URL(path)}})
		}
		return c.api.Create(b.Context(), jc)
	})
	c.awaitWarm(b)

	var objects appsv1.ControllerRevisionList
	require.NoError(b, c.api.List(b.Context(), &objects, client.MatchingLabels{kube.LabelKind: revision.Kind}))
	entries := map[string][]content.Entry{}
	for _, object := range objects.Items {
		var record revision.Record
		require.NoError(b, json.Unmarshal(object.Data.Raw, &record))
		for _, item := range record.Items {
			entries[record.JobCache] = append(entries[record.JobCache], item.Entry)
		}
	}
	for dataset := range count {
		c.datasets = append(c.datasets, entries[jobCacheName(dataset, v1alpha1.SoftAffinity)])
	}
}

// awaitWarm waits until the controller has resolved every JobCache, and counted the nodes that hold it.
func (c *cluster) awaitWarm(b *testing.B) {
	require.EventuallyWithT(b, func(t *assert.CollectT) {
		var list v1alpha1.JobCacheList
		require.NoError(t, c.api.List(b.Context(), &list))
		for _, jc := range list.Items {
			require.True(t, revision.Resolved(&jc), jc.Name)
			require.EqualValues(t, c.nodes/warmEvery, jc.Status.NodeCounts.Ready, jc.Name)
		}
	}, patience, time.Second)
}

// growTo adds nodes, each as its kubelet and its agent would report it.
func (c *cluster) growTo(b *testing.B, nodes int) {
	ctx := b.Context()
	parallel(b, nodes-c.nodes, func(i int) error {
		index := c.nodes + i
		node := newNode(index)
		if err := c.api.Create(ctx, node); err != nil {
			return err
		}
		if err := c.api.Patch(ctx, node, client.RawPatch(types.MergePatchType, []byte(`{"spec":{"taints":null}}`))); err != nil {
			return err
		}
		drivers := &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: node.Name}}
		drivers.Spec.Drivers = []storagev1.CSINodeDriver{{Name: v1alpha1.DriverName, NodeID: node.Name}}
		if err := c.api.Create(ctx, drivers); err != nil {
			return err
		}
		token := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
			Audiences: []string{brokerapi.Audience}, ExpirationSeconds: new(int64(24 * 3600)),
			BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID},
		}}
		if err := c.api.SubResource("token").Create(ctx, agentAccount, token); err != nil {
			return err
		}
		c.tokens.Store(node.Name, token.Status.Token)
		if err := c.api.Create(ctx, nodeCache(node.Name, index)); err != nil {
			return err
		}
		for dataset := index % warmEvery; dataset < len(c.datasets); dataset += warmEvery {
			for _, entry := range c.datasets[dataset] {
				object := entryobject.New(node, entry)
				if err := c.api.Create(ctx, object); err != nil {
					return err
				}
				object.Status = cached(entry)
				if err := c.api.Status().Update(ctx, object); err != nil {
					return err
				}
			}
		}
		return nil
	})
	c.nodes = nodes
}

// nodeCache reports no room on one node in 21, so that each pod is steered away from some.
func nodeCache(node string, index int) *v1alpha1.NodeCache {
	status := v1alpha1.NodeCacheStatus{CapacityBytes: 1 << 40, ReportTime: metav1.Now()}
	if index%21 != 0 {
		status.RoomBytes, status.LargestRoomBytes = 1<<39, 1<<39
	}
	for i := range 10 {
		status.Namespaces = append(status.Namespaces, v1alpha1.NamespaceUsage{Name: fmt.Sprint("team-", i), PodBytes: 1 << 30})
	}
	return &v1alpha1.NodeCache{ObjectMeta: metav1.ObjectMeta{Name: node}, Status: status}
}

func cached(entry content.Entry) v1alpha1.CacheEntryStatus {
	now := metav1.Now()
	return v1alpha1.CacheEntryStatus{
		DiskBytes: entry.Size, FetchedBytes: entry.Size, Disk: "/var/lib/jobcache", FetchedFrom: v1alpha1.FetchedFromOrigin,
		ReadyTime: &now, EvictionTime: &now, FetchDuration: &metav1.Duration{Duration: time.Second},
		Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue, Reason: v1alpha1.ReasonCached, LastTransitionTime: now}},
	}
}

func newNode(index int) *corev1.Node {
	room := corev1.ResourceList{
		corev1.ResourceCPU: resource.MustParse("32"), corev1.ResourceMemory: resource.MustParse("128Gi"), corev1.ResourcePods: resource.MustParse("110"),
	}
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: nodeName(index), Labels: map[string]string{
			corev1.LabelHostname: nodeName(index), corev1.LabelOSStable: "linux", corev1.LabelTopologyZone: fmt.Sprint("zone-", index%3),
		}},
		Status: corev1.NodeStatus{Capacity: room, Allocatable: room, Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	}
	for i := range 50 { // most of a real Node's size
		node.Status.Images = append(node.Status.Images, corev1.ContainerImage{Names: []string{fmt.Sprintf("registry.example/team/image@sha256:%064x", i)}, SizeBytes: 1 << 28})
	}
	return node
}

func parallel(b *testing.B, count int, do func(i int) error) {
	var group errgroup.Group
	group.SetLimit(clients)
	for i := range count {
		group.Go(func() error { return do(i) })
	}
	require.NoError(b, group.Wait())
}
