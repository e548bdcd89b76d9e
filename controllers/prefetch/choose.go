package prefetch

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	corev1helper "k8s.io/component-helpers/scheduling/corev1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

// agentGrace is how long a node that already has requests stays eligible after its CSI driver disappears.
const agentGrace = 5 * time.Minute

// NodeSelector parses spec's node selector. With none, every node matches.
func NodeSelector(spec *v1alpha1.Prefetch) (labels.Selector, error) {
	if spec.NodeSelector == nil {
		return labels.Everything(), nil
	}
	selector, err := metav1.LabelSelectorAsSelector(spec.NodeSelector)
	if err != nil {
		return nil, fault.New(fault.InvalidSpec, "correct prefetch.nodeSelector: %w", err)
	}
	return selector, nil
}

// eligible returns the nodes that match spec and have an agent. They are shared with the informer cache, so the caller
// must not change them.
func (r *Reconciler) eligible(ctx context.Context, spec *v1alpha1.Prefetch, requested requests) ([]corev1.Node, error) {
	selector, err := NodeSelector(spec)
	if err != nil {
		return nil, err
	}
	var nodes corev1.NodeList
	err = r.Client.List(ctx, &nodes, client.MatchingLabelsSelector{Selector: selector}, client.UnsafeDisableDeepCopy)
	if err != nil {
		return nil, err
	}
	untolerated := func(taint corev1.Taint) bool {
		return taint.Effect != corev1.TaintEffectPreferNoSchedule &&
			!corev1helper.TolerationsTolerateTaint(logr.Discard(), spec.Tolerations, &taint, true)
	}
	return slices.DeleteFunc(nodes.Items, func(node corev1.Node) bool {
		return !r.hasAgent(ctx, node.Name, requested[node.Name] != nil) ||
			slices.ContainsFunc(node.Spec.Taints, untolerated)
	}), nil
}

// hasAgent reports whether a node has an agent. A node that already has requests gets agentGrace, because kubelet drops
// the driver while an agent restarts.
func (r *Reconciler) hasAgent(ctx context.Context, node string, requested bool) bool {
	var drivers storagev1.CSINode
	registered := r.Client.Get(ctx, client.ObjectKey{Name: node}, &drivers) == nil && job.HasDriver(&drivers)
	if registered {
		r.driverLost.Delete(node)
	}
	if registered || !requested {
		return registered
	}
	since, _ := r.driverLost.LoadOrStore(node, time.Now())
	return time.Since(since.(time.Time)) < agentGrace
}

// choose picks count of the nodes. It prefers those that already have requests, then those with the most bytes cached.
// A hash breaks ties, so that different JobCaches go to different nodes.
func choose(
	nodes []corev1.Node, count int, owner client.ObjectKey, requested requests, bytesOn func(node string) int64,
) []corev1.Node {
	if len(nodes) <= count {
		return nodes
	}
	type candidate struct {
		node      *corev1.Node
		requested int
		bytes     int64
		hash      content.Key
	}
	candidates := make([]candidate, len(nodes))
	for i := range nodes {
		name := nodes[i].Name
		candidates[i] = candidate{&nodes[i], min(len(requested[name]), 1), bytesOn(name), content.KeyOf(owner.String(), name)}
	}
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(b.requested, a.requested), cmp.Compare(b.bytes, a.bytes), cmp.Compare(b.hash, a.hash))
	})
	chosen := make([]corev1.Node, count)
	for i := range chosen {
		chosen[i] = *candidates[i].node
	}
	return chosen
}
