package controllers_test

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

func TestPlacementPrefersTheMostBytesWhoeverBroughtThem(t *testing.T) {
	p := newPool(t, 5)
	large, small := p.serve("large", strings.Repeat("x", 900)), p.serve("small", strings.Repeat("x", 100))
	p.resolved("other", files(large, small))
	entries := p.entries("other")
	p.resolved("data", files(small+"#renamed", large))
	assert.Nil(t, p.awaitEventNote("no node that the pod can run on has any of its data").Spec.Affinity, "a cold JobCache")

	p.agents[0].report(entries[1], v1alpha1.ReasonCached, "")
	p.agents[1].report(entries[0], v1alpha1.ReasonFetching, "")
	p.agents[2].report(entries[0], v1alpha1.ReasonCached, "")
	p.agents[3].report(entries[0], "NoSpace", "")
	pod := p.awaitPreference(p.names(2, 1, 0))
	terms := softTerms(pod)
	assert.IsDecreasing(t, []int32{terms[0].Weight, terms[1].Weight, terms[2].Weight})
	assert.Nil(t, pod.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution)
	assert.Equal(t, fmt.Sprintf("Preferred %s: %s holds 900 B of the pod's 1000 B", strings.Join(p.names(2, 1, 0), ", "), p.names(2)[0]), p.eventNote(pod))

	copied := p.draft(func(copied *corev1.Pod) { copied.Annotations, copied.Spec = pod.Annotations, pod.Spec })
	p.create(copied)
	assert.Empty(t, preferenceOf(copied), "a copy of a placed pod starts afresh")
}

func TestPlacementFollowsAJobsPinnedRevision(t *testing.T) {
	p := newPool(t, 3)
	jc := p.warm(v1alpha1.Placement{}, 0)
	p.agents[0].start("first", using("data"), inJob("old"))
	p.edit(jc, func() { jc.Spec.Files[0].URI = p.serve("newer", "other bytes") })
	p.agents[1].report(p.entries("data")[0], v1alpha1.ReasonCached, "")
	p.awaitPreference(p.names(1), inJob("new"))
	p.awaitPreference(p.names(0), inJob("old"))
}

func TestPlacementRanksOnlyNodesThatThePodCanRunOn(t *testing.T) {
	p := newPool(t, 8)
	p.warm(v1alpha1.Placement{}, 0, 1, 2, 3, 4, 5, 6)
	change := func(i int, edit func(*corev1.Node)) { p.edit(p.agents[i].node, func() { edit(p.agents[i].node) }) }
	change(1, func(n *corev1.Node) { n.Spec.Unschedulable = true })
	change(2, func(n *corev1.Node) {
		n.Spec.Taints = []corev1.Taint{{Key: "gpu", Effect: corev1.TaintEffectNoSchedule}}
	})
	change(3, func(n *corev1.Node) {
		n.Spec.Taints = []corev1.Taint{{Key: "old", Effect: corev1.TaintEffectPreferNoSchedule}}
	})
	change(4, func(n *corev1.Node) { delete(n.Labels, poolLabel) })
	change(5, func(n *corev1.Node) { n.Labels["zone"] = "b" })
	drivers := &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: p.names(6)[0]}}
	p.edit(drivers, func() { drivers.Spec.Drivers = []storagev1.CSINodeDriver{{Name: "other.example", NodeID: "x"}} })

	p.awaitPreferenceFor(p.names(0, 5))
	p.awaitPreferenceFor(p.names(0, 1, 2, 3, 5), func(pod *corev1.Pod) {
		pod.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
	})
	required := &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "zone", Operator: corev1.NodeSelectorOpDoesNotExist}},
	}}}
	pod := p.awaitPreference(p.names(0), func(pod *corev1.Pod) {
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: required}}
	})
	assert.Equal(t, required, pod.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution)
	for cpu, nodes := range map[string][]string{"4": p.names(0, 5), "5": nil} {
		p.awaitPreferenceFor(nodes, func(pod *corev1.Pod) {
			pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(cpu)}
		})
	}
	require.NoError(t, cluster.api.Delete(t.Context(), p.agents[5].node))
	p.awaitPreference(p.names(0))
}

func TestPlacementYieldsToThePodsOwnPreferences(t *testing.T) {
	p := newPool(t, 4)
	p.warm(v1alpha1.Placement{}, 0, 1)
	for i, zone := range []string{"a", "b", "b", "c"} {
		p.edit(p.agents[i].node, func() { p.agents[i].node.Labels["zone"] = zone })
	}
	likes := func(zone string) podOption {
		return func(pod *corev1.Pod) {
			pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{
				Weight: 1, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "zone", Operator: "In", Values: []string{zone}}}},
			}}}}
		}
	}
	pod := p.awaitPreference(p.names(1), likes("b"))
	assert.Equal(t, softTerms(p.draft(likes("b")))[0], softTerms(pod)[0])
	p.awaitPreference(nil, likes("c"))

	spreads := func(when corev1.UnsatisfiableConstraintAction) podOption {
		return func(pod *corev1.Pod) {
			pod.Spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{MaxSkew: 1, TopologyKey: "zone", WhenUnsatisfiable: when}}
		}
	}
	p.awaitPreferenceFor(p.names(0, 1), spreads(corev1.DoNotSchedule))
	assert.Contains(t, p.eventNote(p.placed(spreads(corev1.ScheduleAnyway))), "comes first")
	assert.Contains(t, p.eventNote(p.placed(func(pod *corev1.Pod) {
		pod.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{PreferredDuringSchedulingIgnoredDuringExecution: []corev1.WeightedPodAffinityTerm{
			{Weight: 1, PodAffinityTerm: corev1.PodAffinityTerm{TopologyKey: "zone"}},
		}}}
	})), "comes first")
}

func TestPlacementLeavesEquallyWarmNodesToTheScheduler(t *testing.T) {
	p := newPool(t, 2)
	p.warm(v1alpha1.Placement{}, 0, 1)
	assert.Nil(t, p.awaitEventNote("Preferred no node: every node that the pod can run on has the same amount").Spec.Affinity)
}

func TestPlacementGatesOnlyPodsThatItCanSteer(t *testing.T) {
	p := newPool(t, 1)
	p.warm(v1alpha1.Placement{}, 0)
	spec := files(p.origin.URL("file"))
	spec.Placement.Strategy = v1alpha1.NoPreference
	p.resolved("anywhere", spec)
	gone := p.resolved("gone", files(p.origin.URL("file")))
	p.agents[0].start("first", using("gone"), inJob("outlives"))
	p.remove(gone)

	for name, options := range map[string][]podOption{
		"nodeName": {on(p.agents[0])},
		"nodeName, set by a webhook after ours had run once": {on(p.agents[0]), gatedBy(v1alpha1.GatePlacement)},
		"DaemonSet":          {ownedBy("DaemonSet", "everywhere")},
		"NoPreference":       {using("anywhere")},
		"a deleted JobCache": {using("gone"), inJob("outlives")},
	} {
		eventually(t, func(c *assert.CollectT) {
			pod := p.draft(options...)
			require.NoError(c, cluster.api.Create(t.Context(), pod, client.DryRunAll), name)
			require.Empty(c, pod.Spec.SchedulingGates, name)
			require.Nil(c, pod.Spec.Affinity, name)
		})
	}
}

func gatedBy(names ...string) podOption {
	return func(pod *corev1.Pod) {
		for _, name := range names {
			pod.Spec.SchedulingGates = append(pod.Spec.SchedulingGates, corev1.PodSchedulingGate{Name: name})
		}
	}
}

func TestPlacementWaitsForAnotherControllersGate(t *testing.T) {
	p := newPool(t, 3)
	p.warm(v1alpha1.Placement{}, 0, 1)
	p.edit(p.agents[1].node, func() { p.agents[1].node.Labels["flavor"] = "spot" })
	p.edit(p.agents[2].node, func() { p.agents[2].node.Labels["flavor"] = "spot" })
	pod := p.draft(gatedBy(v1alpha1.GatePlacement, "kueue.x-k8s.io/admission")) // as on a second call of the webhook
	p.create(pod)
	p.awaitPreference(p.names(1), func(later *corev1.Pod) { later.Spec.NodeSelector["flavor"] = "spot" })

	p.edit(pod, func() {
		require.Len(t, pod.Spec.SchedulingGates, 2)
		require.Nil(t, pod.Spec.Affinity)
		pod.Spec.SchedulingGates, pod.Spec.NodeSelector["flavor"] = pod.Spec.SchedulingGates[:1], "spot"
	})
	assert.Equal(t, p.names(1), preferenceOf(p.awaitUngated(pod)))
}

func TestPlacementRemovesTheGateWithNoNodesAndWhateverTheSourceDoes(t *testing.T) {
	p := newPool(t, 0)
	p.resolved("data", files(p.serve("file", "bytes")))
	assert.Contains(t, p.eventNote(p.placed()), "no node that the pod can run on has a jobcache agent")

	p.origin.ForceStatus("missing", http.StatusNotFound)
	p.awaitReady(p.jobCache("missing", files(p.origin.URL("missing"))), "NotFound")
	assert.Contains(t, p.eventNote(p.placed(using("missing"))), "not resolved")

	silent, err := net.Listen("tcp", loopback+":0")
	require.NoError(t, err)
	defer silent.Close()
	p.jobCache("silent", files(fmt.Sprintf("http://%s/file", silent.Addr())))
	assert.Nil(t, p.placed(using("silent")).Spec.Affinity)
}

func TestPlacementWaitsForANewJobCachesFirstCheck(t *testing.T) {
	p := newPool(t, 2)
	p.warm(v1alpha1.Placement{}, 0)
	p.awaitPreference(p.names(0))
	p.awaitPreference(p.names(0), func(pod *corev1.Pod) {
		using(p.jobCache("new-"+rand.String(8), files(p.origin.URL("file"))).Name)(pod)
	})
}

func TestPlacementSkipsBusyNodes(t *testing.T) {
	p := newPool(t, 2)
	p.warm(v1alpha1.Placement{MaxPodsPerNode: 2, MaxPendingPodsPerNode: 1}, 0)
	p.resolved("other", files(p.serve("other", "other")))
	p.awaitPreference(p.names(0))

	first := p.pod("first", using("other"), on(p.agents[0]))
	assert.Contains(t, p.eventNote(p.awaitPreference(nil)), "busy (maxPodsPerNode 2, maxPendingPodsPerNode 1)")
	p.setStatus(first, corev1.PodStatus{Phase: corev1.PodRunning})
	p.awaitPreference(p.names(0))

	second := p.pod("second", using("other"), on(p.agents[0]))
	p.awaitPreference(nil)
	p.setStatus(second, corev1.PodStatus{Phase: corev1.PodRunning})
	assert.Empty(t, preferenceOf(p.placed()))
	p.setStatus(second, corev1.PodStatus{Phase: corev1.PodSucceeded})
	p.awaitPreference(p.names(0))
}

func TestPlacementCountsABurstAsItSteersIt(t *testing.T) {
	p := newPool(t, 3)
	p.warm(v1alpha1.Placement{MaxPendingPodsPerNode: 3}, 0, 1)
	p.awaitPreferenceFor(p.names(0, 1))
	pods := make([]*corev1.Pod, 16)
	var group errgroup.Group
	for i := range pods {
		pods[i] = p.draft(inJob("burst"))
		group.Go(func() error { return p.try(pods[i]) })
	}
	require.NoError(t, group.Wait())
	steered := map[string][]*corev1.Pod{}
	for _, pod := range pods {
		pod = p.awaitUngated(pod)
		if nodes := preferenceOf(pod); len(nodes) > 0 {
			steered[nodes[0]] = append(steered[nodes[0]], pod)
		}
	}
	first, second := steered[p.names(0)[0]], steered[p.names(1)[0]]
	require.Len(t, first, 3)
	require.Len(t, second, 3)

	p.bind(first[0], p.names(2)[0])
	p.awaitPreference(p.names(0))
	p.setStatus(second[0], corev1.PodStatus{Phase: corev1.PodPending, Conditions: []corev1.PodCondition{
		{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Reason: corev1.PodReasonUnschedulable},
	}})
	p.awaitPreferenceFor(p.names(0, 1))
}

func TestPlacementSteersOneReplicaToEachWarmNode(t *testing.T) {
	p := newPool(t, 3)
	p.warm(v1alpha1.Placement{}, 0, 1)
	p.awaitPreferenceFor(p.names(0, 1))
	var steered []string
	for range 4 {
		steered = append(steered, preferenceOf(p.placed(ownedBy("ReplicaSet", p.namespace)))...)
	}
	assert.ElementsMatch(t, p.names(0, 1), steered)
	assert.Len(t, preferenceOf(p.placed(ownedBy("ReplicaSet", p.namespace+"-next"))), 1, "the next release's replica")
}

func TestPlacementNominatesWhereTheSchedulerSamples(t *testing.T) {
	p := newPool(t, 2)
	p.warm(v1alpha1.Placement{}, 0)
	for range 100 {
		require.NoError(t, cluster.api.Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{GenerateName: "filler-"}}))
	}
	pod := p.probe("a nomination", func(pod *corev1.Pod) bool { return pod.Status.NominatedNodeName == p.names(0)[0] })
	assert.Equal(t, p.names(0), preferenceOf(pod))
	meek := &schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: p.namespace}, PreemptionPolicy: new(corev1.PreemptNever)}
	require.NoError(t, cluster.api.Create(t.Context(), meek))
	eventually(t, func(c *assert.CollectT) { // admission learns of the class through a watch
		pod := p.draft(func(pod *corev1.Pod) { pod.Spec.PriorityClassName = meek.Name })
		require.NoError(c, cluster.api.Create(t.Context(), pod, client.DryRunAll))
	})
	for name, option := range map[string]podOption{
		"another scheduler": func(pod *corev1.Pod) { pod.Spec.SchedulerName = "other" },
		"no preemption":     func(pod *corev1.Pod) { pod.Spec.PriorityClassName = meek.Name },
	} {
		assert.Empty(t, p.awaitPreference(p.names(0), option).Status.NominatedNodeName, name)
	}
}

func TestPlacementRemovesTheGateIfAPolicyRefusesThePreference(t *testing.T) {
	p := newPool(t, 2)
	p.warm(v1alpha1.Placement{}, 0)
	p.awaitPreference(p.names(0))
	named := metav1.ObjectMeta{Name: p.namespace}
	require.NoError(t, cluster.api.Create(t.Context(), &admissionv1.ValidatingAdmissionPolicy{ObjectMeta: named, Spec: admissionv1.ValidatingAdmissionPolicySpec{
		MatchConstraints: &admissionv1.MatchResources{
			NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: p.namespace}},
			ResourceRules: []admissionv1.NamedRuleWithOperations{{RuleWithOperations: admissionv1.RuleWithOperations{
				Operations: []admissionv1.OperationType{admissionv1.Update},
				Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods", "pods/status"}},
			}}},
		},
		Validations: []admissionv1.Validation{{Expression: "!has(object.spec.affinity) && !has(object.status.nominatedNodeName)", Message: "no affinity here"}},
	}}))
	require.NoError(t, cluster.api.Create(t.Context(), &admissionv1.ValidatingAdmissionPolicyBinding{ObjectMeta: named, Spec: admissionv1.ValidatingAdmissionPolicyBindingSpec{
		PolicyName: p.namespace, ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny},
	}}))
	pod := p.awaitEventNote("refused the preference.*no affinity here")
	assert.Nil(t, pod.Spec.Affinity)
	assert.Empty(t, pod.Status.NominatedNodeName)
}
