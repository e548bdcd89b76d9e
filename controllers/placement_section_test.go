package controllers_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/hub"
)

// sectioned creates the JobCache "data", and waits until the controller has seen all of the pool's nodes.
func (p *pool) sectioned(spec v1alpha1.JobCacheSpec) {
	everywhere := files(p.serve("probe", "probe"))
	everywhere.Placement.NodesPerSection = int32(len(p.agents))
	p.resolved("everywhere", everywhere)
	p.resolved("data", spec)
	p.probe("every node", func(pod *corev1.Pod) bool { return len(preferenceOf(pod)) == len(p.agents) }, using("everywhere"), splitAt("probe", 0))
}

// pair returns the two nodes of the section that a pod with these options starts in.
func (p *pool) pair(section string, options ...podOption) []string {
	p.Helper()
	nodes := preferenceOf(p.awaitEventNote("split starts in "+section+"$", options...))
	require.Len(p, nodes, 2)
	return nodes
}

func TestPlacementGivesEachSectionItsPair(t *testing.T) {
	p := newPool(t, 6)
	table := p.serve("table", "a cold file")
	p.sectioned(files(table))
	first, second := p.pair("section 0 of table", splitAt("table", 0)), p.pair("section 1 of table", splitAt("table", "256Mi"))

	assert.Equal(t, first, p.pair("section 0 of table", splitAt("table", 256<<20-1)))
	assert.Equal(t, second, p.pair("section 1 of table", splitAt("/jobcache/table", " 500M\n")))
	indexed := func(pod *corev1.Pod) { pod.Annotations[batchv1.JobCompletionIndexAnnotation] = "1" }
	assert.Equal(t, first, p.pair("section 0 of table", split("split-of=table", "split-size=200Mi"), indexed), "a split that ends in the next section")
	assert.Equal(t, second, p.pair("section 1 of table", split("split-of=table", "split-size=64Mi"), labelled(appsv1.PodIndexLabel, "4")))
	p.pair("section 4 of table", splitAt("table", "256Mi"), split("section-size=64Mi"))

	p.serve("table", "a new version")
	p.resolved("other", files(table+"#renamed"))
	assert.Equal(t, first, p.pair("section 0 of renamed", using("other"), splitAt("renamed", 0)))

	pairs := map[string]bool{}
	for i := range 10 {
		pairs[fmt.Sprint(p.pair(fmt.Sprintf("section %d of table", i), splitAt("table", i<<28)))] = true
	}
	assert.Greater(t, len(pairs), 2, "of the 30 ordered pairs")
}

func TestPlacementSkipsASectionsBusyNodes(t *testing.T) {
	p := newPool(t, 3)
	spec := files(p.serve("table", "bytes"))
	spec.Placement.MaxPendingPodsPerNode = 1
	p.sectioned(spec)
	pair := p.pair("section 0 of table", splitAt("table", 0))
	third := slices.DeleteFunc(p.names(0, 1, 2), func(name string) bool { return slices.Contains(pair, name) })
	for i, left := range [][]string{pair[1:], third, nil} {
		p.pod(fmt.Sprint("busy-", i), using("data"), func(pod *corev1.Pod) { pod.Spec.NodeName = slices.Concat(pair, third)[i] })
		p.awaitPreference(left, splitAt("table", 0))
	}
}

func TestPlacementSharesASectionsPairBetweenReplicas(t *testing.T) {
	p := newPool(t, 3)
	p.sectioned(files(p.serve("table", "bytes")))
	pair := p.pair("section 0 of table", splitAt("table", 0))
	for i := range 4 {
		assert.Equal(t, pair[i%2], preferenceOf(p.placed(splitAt("table", 0), ownedBy("StatefulSet", p.namespace)))[0])
	}
}

func TestPlacementRefusesMalformedAnnotationsByName(t *testing.T) {
	p := newPool(t, 0)
	p.jobCache("data", files(p.serve("table", "bytes")))
	for says, annotations := range map[string][]string{
		`jobcache.dev/split-start: "64MB" is not a number`:                               {"split-of=table", "split-start=64MB"},
		`jobcache.dev/split-start: "64m" is not a number`:                                {"split-of=table", "split-start=64m"},
		`jobcache.dev/split-start: "-1" is not a number`:                                 {"split-of=table", "split-start=-1"},
		`jobcache.dev/split-start: "" is not a number`:                                   {"split-of=table", "split-start="},
		`jobcache.dev/split-start: "1e99" is not a number`:                               {"split-of=table", "split-start=1e99"},
		`jobcache.dev/split-start: "1e999999999" is not a number`:                        {"split-of=table", "split-start=1e999999999"},
		`jobcache.dev/split-size: "0" is not a number`:                                   {"split-of=table", "split-size=0"},
		`jobcache.dev/section-size: "0" is not a number`:                                 {"section-size=0"},
		"jobcache.dev/split-size: the pod has no index":                                  {"split-of=table", "split-size=1Mi"},
		"jobcache.dev/split-start: it does not say which file":                           {"split-start=0"},
		"jobcache.dev/split-of: it does not say where":                                   {"split-of=table"},
		"jobcache.dev/split-start and jobcache.dev/split-size both":                      {"split-of=table", "split-start=0", "split-size=1"},
		`jobcache.dev/split-of: "../table" is not a path in the volume`:                  {"split-of=../table", "split-start=0"},
		`jobcache.dev/split-of: "/data/table" is not a path in the volume`:               {"split-of=/data/table", "split-start=0"},
		`jobcache.dev/split-of: the volume has no item "Table"; begin the path with one`: {"split-of=Table", "split-start=0"},
	} {
		refusal := p.try(p.draft(split(annotations...)))
		assert.ErrorContains(t, refusal, says)
		assert.ErrorContains(t, refusal, `JobCache "data"`)
	}
	assert.ErrorContains(t, p.try(p.draft(split("split-of=table", "split-size=1000Pi"), labelled(appsv1.PodIndexLabel, "99"))), "past the end of any file")
}

func TestPlacementSchemaAdmitsOnlyWhatGoCanUse(t *testing.T) {
	tn := newTenant(t)
	try := func(field string, value any) error {
		return cluster.api.Create(t.Context(), &unstructured.Unstructured{Object: map[string]any{
			"apiVersion": v1alpha1.GroupVersion.String(), "kind": "JobCache", "metadata": map[string]any{"namespace": tn.namespace, "name": "data"},
			"spec": map[string]any{"files": []any{map[string]any{"uri": "/file"}}, "placement": map[string]any{field: value}},
		}}, client.DryRunAll)
	}
	for _, size := range []any{1, 268435456, "268435456", "64Mi", "1.5Gi", "500M", "1Pi"} {
		assert.NoError(t, try("sectionSize", size), size)
	}
	for _, size := range []any{0, -1, 1.5, "0", "0.1", "-1Mi", "64MB", "64m", "1e999999999", "1e1.5", "2Pi", "9999999999999999P", ""} {
		assert.ErrorContains(t, try("sectionSize", size), "sectionSize", size)
	}
	for field, value := range map[string]any{"strategy": "Hard", "nodesPerSection": 0, "maxPodsPerNode": 1 << 40, "maxPendingPodsPerNode": -1} {
		assert.ErrorContains(t, try(field, value), field)
	}

	jc := &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Name: "defaults"}, Spec: files("/file")}
	tn.create(jc)
	assert.Equal(t, "256Mi", jc.Spec.Placement.SectionSize.String())
	jc.Spec.Placement.SectionSize = nil
	assert.Equal(t, v1alpha1.Placement{Strategy: v1alpha1.SoftAffinity, NodesPerSection: 2, MaxPodsPerNode: 100, MaxPendingPodsPerNode: 10}, jc.Spec.Placement)
}

func TestPlacementFindsTheFileThatADirectorysSplitStartsIn(t *testing.T) {
	p := newPool(t, 4)
	source := hub.Start(t, hub.Options{})
	source.Commit("acme/events", "main", map[string][]byte{"README": make([]byte, 10), "day/1": make([]byte, 100), "day/2": make([]byte, 300)})
	p.create(&corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "hub"}, Data: source.Secret("")})
	spec := files("hf://acme/events")
	spec.Files[0].SecretRef, spec.Placement.SectionSize = &v1alpha1.SecretReference{Name: "hub"}, resource.NewQuantity(200, resource.DecimalSI)
	p.sectioned(spec)

	pair := p.pair("section 1 of events/day/2", splitAt("events/day/2", 200))
	assert.Equal(t, pair, p.pair("section 1 of events/day/2", splitAt("events/day/", 300)))
	assert.Equal(t, pair, p.pair("section 1 of events/day/2", splitAt("events", 310)))
	p.pair("section 0 of events/day/2", splitAt("events", 309))
	p.pair("section 0 of events/day/1", splitAt("events", 10))
}
