package doctor

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/probe"
	"github.com/jobcache/jobcache/plugin/agents"
	"github.com/jobcache/jobcache/plugin/session"
)

const liveCheck = "Live"

// Options are the command's flags.
type Options struct {
	// Live adds the live check, which the other fields are for.
	Live         bool
	Nodes        []string
	RuntimeClass string
	// Timeout bounds each of its steps.
	Timeout time.Duration
}

// live is one run of the live check. A pod serves made-up items, and on each chosen node other pods read them.
type live struct {
	*doctor
	Options
	// name begins the names of the run's objects, and the paths of its items.
	name  string
	nodes []string
	// template is the controller's. Its image is on every node, and its security context suits the cluster.
	template corev1.PodSpec
	// hasFUSE and hasPeers are what the agents were started with.
	hasFUSE, hasPeers bool
	// server owns the run's other objects.
	server *corev1.Pod
	// objects has all that were created, and have not been seen to be gone.
	objects []client.Object
}

func (l *live) create(ctx context.Context, object client.Object) error {
	err := l.Client.Create(ctx, object)
	if err == nil {
		l.objects = append(l.objects, object)
	}
	return err
}

// reading is one pod's use of the items that were made for a node.
type reading struct {
	node, itemsOf string
	pod           *corev1.Pod
}

func (d *doctor) live(ctx context.Context, o Options) (err error) {
	l := &live{doctor: d, Options: o, name: "jobcache-doctor-" + strings.ToLower(rand.Text()[:8])}
	if err := l.prepare(ctx); err != nil {
		return err
	}
	l.server = l.serverPod()
	if err := l.create(ctx, l.server); err != nil {
		return err
	}
	// An interrupt cleans up too.
	defer func() { err = errors.Join(err, l.cleanUp(context.WithoutCancel(ctx))) }()
	if err := l.awaitPod(ctx, l.server, l.Clock.Now().Add(l.Timeout), agents.Ready); err != nil {
		return fmt.Errorf("the server on %s: %w", l.nodes[0], err)
	}
	var own, others []reading
	for i, node := range l.nodes {
		if err := l.createJobCaches(ctx, i); err != nil {
			return err
		}
		own = append(own, reading{node, node, l.reader("read", node, i, l.hasFUSE)})
	}
	passed, err := l.read(ctx, own, l.notePassed)
	if err != nil {
		return err
	}
	switch {
	case !l.hasPeers:
		l.note(Skipped, "taking from a peer: the chart's peers.enabled is false", "")
	case len(passed) < 2:
		l.note(Skipped, "taking from a peer: it needs two nodes that have passed", "")
	default:
		for i, node := range passed {
			peer := passed[(i+1)%len(passed)]
			others = append(others, reading{node, peer, l.reader("peer", node, slices.Index(l.nodes, peer), false)})
		}
		_, err = l.read(ctx, others, l.notePeer)
	}
	return err
}

// prepare learns how jobcache is installed, and chooses the nodes.
func (l *live) prepare(ctx context.Context) error {
	var deployments appsv1.DeploymentList
	var nodes corev1.NodeList
	pods, err := agents.Pods(ctx, l.Client, "agent")
	if err := cmp.Or(err, l.Client.List(ctx, &deployments, agents.Ours), l.Client.List(ctx, &nodes)); err != nil {
		return err
	}
	agentOn := byNode(slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !agents.Ready(&pod) }))
	controller := slices.IndexFunc(deployments.Items, func(d appsv1.Deployment) bool { return d.Name == "jobcache-controller" })
	if controller < 0 || len(agentOn) == 0 {
		return errors.New("it needs the controller and a ready agent")
	}
	l.template = deployments.Items[controller].Spec.Template.Spec
	if deployments.Items[controller].Namespace != l.Namespace {
		l.template.ImagePullSecrets = nil // They are not in this namespace.
	}
	suits, err := l.runtimeSelector(ctx)
	if err != nil {
		return err
	}
	for _, node := range l.Nodes {
		if agentOn[node] == nil {
			return fmt.Errorf("--node %q is not a node with a ready agent; `kubectl jobcache top` lists the nodes", node)
		}
	}
	l.nodes = slices.Compact(slices.Sorted(slices.Values(l.Nodes)))
	if len(l.nodes) == 0 {
		l.nodes = oneOfEachKind(slices.DeleteFunc(nodes.Items, func(node corev1.Node) bool {
			return agentOn[node.Name] == nil || !suits.Matches(labels.Set(node.Labels))
		}))
	}
	if len(l.nodes) == 0 {
		return errors.New("no node with a ready agent suits --runtime-class")
	}
	flags := flagsOf(agentOn[l.nodes[0]])
	l.hasFUSE, l.hasPeers = flags.Has("--keeper-dir"), flags.Has("--peer-address")
	return nil
}

// runtimeSelector matches the nodes that have the readers' runtime.
func (l *live) runtimeSelector(ctx context.Context) (labels.Selector, error) {
	if l.RuntimeClass == "" {
		return labels.Everything(), nil
	}
	var class nodev1.RuntimeClass
	err := l.Client.Get(ctx, client.ObjectKey{Name: l.RuntimeClass}, &class)
	return labels.SelectorFromSet(ptr.Deref(class.Scheduling, nodev1.Scheduling{}).NodeSelector), err
}

// oneOfEachKind returns a node for each combination of system, kernel, runtime and architecture. It returns at least two
// if there are two, so that one can take from the other.
func oneOfEachKind(nodes []corev1.Node) (names []string) {
	seen := map[[4]string]bool{}
	var spare []string
	for _, node := range nodes {
		info := node.Status.NodeInfo
		kind := [4]string{info.OSImage, info.KernelVersion, info.ContainerRuntimeVersion, info.Architecture}
		if seen[kind] {
			spare = append(spare, node.Name)
		} else {
			names = append(names, node.Name)
		}
		seen[kind] = true
	}
	if len(names) == 1 && len(spare) > 0 {
		names = append(names, spare[0])
	}
	return names
}

// seed makes the i-th node's items its own, so that this node has to fetch them from the server.
func (l *live) seed(i int) string { return fmt.Sprint(l.name, "-", i) }

// createJobCaches keeps the FUSE items apart from the eager ones, whose download would delay their mount.
func (l *live) createJobCaches(ctx context.Context, i int) error {
	item := func(name string) v1alpha1.Item {
		host := net.JoinHostPort(l.server.Status.PodIP, strconv.Itoa(probe.Port))
		return v1alpha1.Item{URI: fmt.Sprintf("http://%s/%s/%s", host, l.seed(i), name)}
	}
	specs := map[string]v1alpha1.JobCacheSpec{eager: {
		Files: []v1alpha1.File{{Item: item(probe.File)}}, Archives: []v1alpha1.Archive{{Item: item(probe.Archive)}},
	}}
	if l.hasFUSE {
		specs[fuse] = v1alpha1.JobCacheSpec{Files: []v1alpha1.File{
			{Item: item(probe.Streamed), FetchPolicy: v1alpha1.Streaming}, {Item: item(probe.OnDemand), FetchPolicy: v1alpha1.OnDemand},
		}}
	}
	for kind, spec := range specs {
		// With a retention of its own, an entry waits for the peer whatever the chart's default is.
		spec.MountPath, spec.Retention = "/"+kind, &metav1.Duration{Duration: 2 * l.Timeout.Round(time.Second)}
		if err := l.create(ctx, &v1alpha1.JobCache{ObjectMeta: l.metadata(fmt.Sprint(i, "-", kind)), Spec: spec}); err != nil {
			return err
		}
	}
	return nil
}

// read runs the readers together, notes what each found, and returns the nodes where all bytes were right.
func (l *live) read(
	ctx context.Context, readings []reading, notePassed func(context.Context, reading) error,
) (passed []string, err error) {
	for _, r := range readings {
		if err := l.create(ctx, r.pod); err != nil {
			return nil, err
		}
	}
	deadline := l.Clock.Now().Add(l.Timeout)
	for _, r := range readings {
		findings, err := l.findings(ctx, r.pod, deadline)
		if ctx.Err() != nil {
			return nil, ctx.Err()
		} else if err != nil {
			l.note(Failed, fmt.Sprintf("%s: %v", r.node, err), "docs/troubleshooting.md explains each reason; "+
				"sources.allow, sources.proxy and this namespace's NetworkPolicies must let jobcache reach the pod "+l.server.Name)
			continue
		}
		if findings[probe.Streamed] == probe.NotStreamed {
			if l.RuntimeClass == "" { // A sandboxed runtime hides which filesystem a file is on.
				l.note(Warning, fmt.Sprintf("%s: item %q: %s", r.node, probe.Streamed, probe.NotStreamed),
					"the node may only have been slow; if this repeats, read its agent's log")
			}
			delete(findings, probe.Streamed)
		}
		maps.DeleteFunc(findings, func(_, problem string) bool { return problem == "" })
		for _, name := range slices.Sorted(maps.Keys(findings)) {
			l.note(Failed, fmt.Sprintf("%s: item %q: %s", r.node, name, findings[name]),
				"if the runtime binds volumes as Kata does, give its RuntimeClass a name that is not runc's, crun's, gVisor's, "+
					"NVIDIA's or in the chart's runtimes.recursiveClasses; if SELinux denies it, the agent's log says why")
		}
		if len(findings) == 0 {
			passed = append(passed, r.node)
			if err := notePassed(ctx, r); err != nil {
				return nil, err
			}
		}
	}
	return passed, nil
}

func (l *live) notePassed(_ context.Context, r reading) error {
	what := "a file and an unpacked archive"
	if l.hasFUSE {
		what = "a file, an unpacked archive, a Streaming file and an OnDemand one"
	}
	l.note(OK, fmt.Sprintf("%s: a pod read %s", r.node, what), "")
	return nil
}

func (l *live) notePeer(ctx context.Context, r reading) error {
	var from string
	file := "/" + l.seed(slices.Index(l.nodes, r.itemsOf)) + "/" + probe.File
	err := l.await(ctx, l.Clock.Now().Add(l.Timeout), func() (bool, error) {
		entries, err := l.entries(ctx, r.node)
		if i := slices.IndexFunc(entries, func(e v1alpha1.CacheEntry) bool { return strings.HasSuffix(e.Spec.URI, file) }); i >= 0 {
			from = entries[i].Status.FetchedFrom
		}
		return from != "", err
	})
	switch {
	case err != nil:
		return fmt.Errorf("waiting for the agent on %s to report its entry: %w", r.node, err)
	case from == v1alpha1.FetchedFromPeer:
		l.note(OK, fmt.Sprintf("%s: it took a file from %s", r.node, r.itemsOf), "")
	default:
		l.note(Failed, fmt.Sprintf("%s: it went to the server for a file that %s had", r.node, r.itemsOf),
			"let the agents' pods reach each other's port 7443")
	}
	return nil
}

// entries returns the run's CacheEntries on a node.
func (l *live) entries(ctx context.Context, node string) ([]v1alpha1.CacheEntry, error) {
	var list v1alpha1.CacheEntryList
	err := l.Client.List(ctx, &list, client.MatchingFields{"spec.nodeName": node})
	return slices.DeleteFunc(list.Items, func(entry v1alpha1.CacheEntry) bool {
		return !strings.Contains(entry.Spec.URI, "/"+l.name+"-")
	}), err
}

// cleanUp deletes the run's objects, has the agents delete its entries, and waits for both.
func (l *live) cleanUp(ctx context.Context) error {
	if err := l.Client.Delete(ctx, l.server); client.IgnoreNotFound(err) != nil {
		return err
	}
	entries := 0
	err := l.await(ctx, l.Clock.Now().Add(l.Timeout), func() (_ bool, err error) {
		l.objects = slices.DeleteFunc(l.objects, func(object client.Object) bool {
			return apierrors.IsNotFound(l.Client.Get(ctx, client.ObjectKeyFromObject(object), object))
		})
		entries, err = l.purge(ctx)
		return len(l.objects) == 0 && entries == 0, err
	})
	if err != nil {
		return fmt.Errorf("cleaning up %s and %s of %s: %w",
			session.Count(len(l.objects), "object", "objects"), session.Count(entries, "entry", "entries"), l.name, err)
	}
	return nil
}

// purge asks the agents to delete the run's entries, and returns how many there still are.
func (l *live) purge(ctx context.Context) (left int, err error) {
	for _, node := range l.nodes {
		entries, err := l.entries(ctx, node)
		if err != nil {
			return left, err
		}
		for _, entry := range entries {
			left++
			if entry.Spec.EvictionPolicy == v1alpha1.WhenUnused {
				continue
			}
			marked := entry.DeepCopy()
			marked.Spec.EvictionPolicy = v1alpha1.WhenUnused
			if err := l.Client.Patch(ctx, marked, client.MergeFrom(&entry)); client.IgnoreNotFound(err) != nil {
				return left, err
			}
		}
	}
	return left, nil
}
