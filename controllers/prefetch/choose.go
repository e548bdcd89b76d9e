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
	"github.com/jobcache/jobcache/controllers/job"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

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

// eligible returns the nodes that spec admits. They are the cache's own: do not change them.
func (r *Reconciler) eligible(ctx context.Context, spec *v1alpha1.Prefetch, asked requests) ([]corev1.Node, error) {
	selector, err := NodeSelector(spec)
	if err != nil {
		return nil, err
	}
	var nodes corev1.NodeList
	if err := r.Client.List(ctx, &nodes, client.MatchingLabelsSelector{Selector: selector}, client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(nodes.Items, func(node corev1.Node) bool {
		return !r.hasAgent(ctx, node.Name, asked[node.Name] != nil) || slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
			return taint.Effect != corev1.TaintEffectPreferNoSchedule && !corev1helper.TolerationsTolerateTaint(logr.Discard(), spec.Tolerations, &taint, true)
		})
	}), nil
}

// hasAgent is patient with a node that was already asked: kubelet forgets the driver while an agent restarts.
func (r *Reconciler) hasAgent(ctx context.Context, node string, asked bool) bool {
	var drivers storagev1.CSINode
	registered := r.Client.Get(ctx, client.ObjectKey{Name: node}, &drivers) == nil && job.HasDriver(&drivers)
	if registered {
		r.driverLost.Delete(node)
	}
	if registered || !asked {
		return registered
	}
	since, _ := r.driverLost.LoadOrStore(node, time.Now())
	return time.Since(since.(time.Time)) < agentGrace
}

// choose takes count of the nodes: those already asked, then those with the most bytes, then by a hash that spreads JobCaches.
func choose(nodes []corev1.Node, count int, owner client.ObjectKey, asked requests, bytesOn func(node string) int64) []corev1.Node {
	if len(nodes) <= count {
		return nodes
	}
	type candidate struct {
		node  *corev1.Node
		asked int
		bytes int64
		draw  content.Key
	}
	candidates := make([]candidate, len(nodes))
	for i := range nodes {
		name := nodes[i].Name
		candidates[i] = candidate{&nodes[i], min(len(asked[name]), 1), bytesOn(name), content.KeyOf(owner.String(), name)}
	}
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(b.asked, a.asked), cmp.Compare(b.bytes, a.bytes), cmp.Compare(b.draw, a.draw))
	})
	chosen := make([]corev1.Node, count)
	for i := range chosen {
		chosen[i] = *candidates[i].node
	}
	return chosen
}
