package controllers_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/placement"
	"github.com/jobcache/jobcache/internal/content"
)

const poolLabel = "test/pool"

// pool is a tenant with its own nodes, which its pods select.
type pool struct {
	*tenant
	agents []*agent
}

// newPool creates nodes that are ready and have the driver. Tests cache nothing on the last one.
func newPool(t *testing.T, size int) *pool {
	p := &pool{tenant: newTenant(t)}
	for range size {
		a := p.agent()
		p.edit(a.node, func() { a.node.Labels, a.node.Spec.Taints = map[string]string{poolLabel: p.namespace}, nil })
		a.node.Status.Allocatable = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("4")}
		require.NoError(t, cluster.api.Status().Update(t.Context(), a.node))
		require.NoError(t, cluster.api.Create(t.Context(), &storagev1.CSINode{
			ObjectMeta: metav1.ObjectMeta{Name: a.node.Name},
			Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: v1alpha1.DriverName, NodeID: a.node.Name}}},
		}))
		p.agents = append(p.agents, a)
	}
	return p
}

// names returns the names of the nodes with these indexes.
func (p *pool) names(indexes ...int) (names []string) {
	for _, i := range indexes {
		names = append(names, p.agents[i].node.Name)
	}
	return names
}

// entries returns what a node would cache for a JobCache.
func (p *pool) entries(jobCache string) (entries []content.Entry) {
	pod, assignment := p.agents[0].start("entries-of-"+jobCache, using(jobCache))
	p.remove(pod)
	for _, item := range assignment.Revision.Items {
		entries = append(entries, item.Entry)
	}
	return entries
}

// warm creates the JobCache "data" with one file, and reports that file as cached on the nodes with these indexes.
func (p *pool) warm(settings v1alpha1.Placement, indexes ...int) *v1alpha1.JobCache {
	spec := files(p.serve("file", "bytes"))
	spec.Placement = settings
	jc := p.resolved("data", spec)
	entry := p.entries("data")[0]
	for _, i := range indexes {
		p.agents[i].report(entry, v1alpha1.ReasonCached, "")
	}
	return jc
}

// draft returns a pod that selects the pool's nodes and uses the JobCache "data". It does not create it.
func (p *pool) draft(options ...podOption) *corev1.Pod {
	pod := newPod("", using("data"))
	pod.Namespace, pod.GenerateName, pod.Spec.NodeSelector = p.namespace, "pod-", map[string]string{poolLabel: p.namespace}
	for _, option := range options {
		option(pod)
	}
	return pod
}

// placed creates a pod, and returns it once its gate has been removed.
func (p *pool) placed(options ...podOption) *corev1.Pod {
	p.Helper()
	pod := p.draft(options...)
	p.create(pod)
	require.True(p, placement.Gated(pod))
	return p.awaitUngated(pod)
}

func (p *pool) awaitUngated(pod *corev1.Pod) (lifted *corev1.Pod) {
	p.Helper()
	eventually(p.T, func(c *assert.CollectT) {
		lifted = &corev1.Pod{}
		require.NoError(c, cluster.api.Get(p.Context(), client.ObjectKeyFromObject(pod), lifted))
		require.Empty(c, lifted.Spec.SchedulingGates)
	})
	return lifted
}

// probe creates pods one after another until check passes, because the controller sees a change only after a delay. It
// deletes each pod, and returns the one that passed.
func (p *pool) probe(want any, check func(*corev1.Pod) bool, options ...podOption) *corev1.Pod {
	p.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(tick) {
		pod := p.placed(options...)
		p.remove(pod)
		if check(pod) {
			return pod
		} else if time.Now().After(deadline) {
			p.Fatalf("want %q, but the last pod's event says: %s", want, p.eventNote(pod))
		}
	}
}

// awaitEventNote waits until a pod with these options gets a placement event that matches a pattern.
func (p *pool) awaitEventNote(pattern string, options ...podOption) *corev1.Pod {
	p.Helper()
	return p.probe(pattern, func(pod *corev1.Pod) bool { return regexp.MustCompile(pattern).MatchString(p.eventNote(pod)) }, options...)
}

// awaitPreference waits until a pod with these options prefers exactly these nodes, in this order.
func (p *pool) awaitPreference(nodes []string, options ...podOption) *corev1.Pod {
	p.Helper()
	return p.probe(nodes, func(pod *corev1.Pod) bool { return slices.Equal(nodes, preferenceOf(pod)) }, options...)
}

// awaitPreferenceFor is like awaitPreference, but ignores the order.
func (p *pool) awaitPreferenceFor(nodes []string, options ...podOption) {
	p.Helper()
	p.probe(nodes, func(pod *corev1.Pod) bool { return sets.New(nodes...).Equal(sets.New(preferenceOf(pod)...)) }, options...)
}

// eventNote returns the note of a placed pod's event.
func (p *pool) eventNote(pod *corev1.Pod) string {
	p.Helper()
	if len(preferenceOf(pod)) == 0 {
		return p.awaitEvent(pod, v1alpha1.ReasonNoPreferredNodes).Note
	}
	return p.awaitEvent(pod, v1alpha1.ReasonPreferredNodes).Note
}

func softTerms(pod *corev1.Pod) []corev1.PreferredSchedulingTerm {
	if pod.Spec.Affinity == nil || pod.Spec.Affinity.NodeAffinity == nil {
		return nil
	}
	return pod.Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution
}

// preferenceOf returns the nodes that a pod's affinity names, which is what the scheduler reads.
func preferenceOf(pod *corev1.Pod) (nodes []string) {
	for _, term := range softTerms(pod) {
		for _, field := range term.Preference.MatchFields {
			nodes = append(nodes, field.Values...)
		}
	}
	return nodes
}

// split sets annotations, each given as "split-of=value".
func split(annotations ...string) podOption {
	return func(pod *corev1.Pod) {
		for _, annotation := range annotations {
			key, value, _ := strings.Cut(annotation, "=")
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, "jobcache.dev/"+key, value)
		}
	}
}

func splitAt(path string, start any) podOption {
	return split("split-of="+path, fmt.Sprint("split-start=", start))
}

func (p *pool) setStatus(pod *corev1.Pod, status corev1.PodStatus) {
	p.Helper()
	before := pod.DeepCopy()
	pod.Status.Phase, pod.Status.Conditions = status.Phase, status.Conditions
	require.NoError(p, cluster.api.Status().Patch(p.Context(), pod, client.MergeFrom(before)))
}

// bind binds a pod to a node, as the scheduler would.
func (p *pool) bind(pod *corev1.Pod, node string) {
	p.Helper()
	binding := &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Target: corev1.ObjectReference{Kind: "Node", Name: node}}
	require.NoError(p, cluster.api.SubResource("binding").Create(p.Context(), pod, binding))
}
