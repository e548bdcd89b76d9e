package prefetch

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/inventory"
)

// plan lists the requests to add and to withdraw, so that exactly the chosen nodes are asked for the items.
type plan struct {
	request  []newRequest
	withdraw []*v1alpha1.CacheEntry
	// chosen and ready count nodes.
	chosen, ready int
	// failure is that of the first failing node by name, so that the same entries always give the same message.
	failure *failure
}

type newRequest struct {
	node  *corev1.Node
	entry content.Entry
}

type failure struct {
	node, item string
	condition  *metav1.Condition
}

func makePlan(nodes []corev1.Node, items []content.Item, existing requests) plan {
	p := plan{chosen: len(nodes)}
	current := map[content.Key]bool{}
	items = slices.DeleteFunc(slices.Clone(items), func(item content.Item) bool {
		duplicate := current[item.Key]
		current[item.Key] = true
		return duplicate
	})
	// A chosen node keeps an older revision until the new one is ready there, unless it has run out of space.
	keepsOlder := map[string]bool{}
	for i := range nodes {
		allReady, outOfSpace := p.addNode(&nodes[i], items, existing[nodes[i].Name])
		keepsOlder[nodes[i].Name] = !allReady && !outOfSpace
		if allReady {
			p.ready++
		}
	}
	for node, objects := range existing {
		keepOlder, chosen := keepsOlder[node]
		for key, object := range objects {
			if !chosen || !current[key] && (!keepOlder || inventory.StateOf(object) != inventory.Ready) {
				p.withdraw = append(p.withdraw, object)
			}
		}
	}
	return p
}

// planOnError is the plan while the spec is invalid or a source fails. Nodes keep the entries that are ready, so that a
// typo in an edit does not empty their caches, and stop fetching the others.
func planOnError(existing requests) (p plan) {
	for _, objects := range existing {
		for _, object := range objects {
			if inventory.StateOf(object) != inventory.Ready {
				p.withdraw = append(p.withdraw, object)
			}
		}
	}
	return p
}

// addNode plans a request for each item that a node has not been asked for, and notes the node's failures.
func (p *plan) addNode(
	node *corev1.Node, items []content.Item, existing map[content.Key]*v1alpha1.CacheEntry,
) (allReady, outOfSpace bool) {
	allReady = true
	for _, item := range items {
		object := existing[item.Key]
		if object == nil {
			p.request = append(p.request, newRequest{node, item.Entry})
			allReady = false
			continue
		}
		state := inventory.StateOf(object)
		allReady = allReady && state == inventory.Ready
		if state == inventory.Failed {
			condition := meta.FindStatusCondition(object.Status.Conditions, v1alpha1.ConditionReady)
			outOfSpace = outOfSpace || fault.Reason(condition.Reason).Is(fault.LacksRoom)
			if p.failure == nil || node.Name < p.failure.node {
				p.failure = &failure{node.Name, item.Name, condition}
			}
		}
	}
	return allReady, outOfSpace
}

// condition returns the Prefetched condition of a JobCache that wants at least minNodes nodes.
func (p *plan) condition(revision string, minNodes int) metav1.Condition {
	progress := fmt.Sprintf("%d of %d nodes hold revision %s", p.ready, p.chosen, revision)
	switch {
	case p.failure != nil:
		return notPrefetched(p.failure.condition.Reason,
			fmt.Sprintf("%s; on %s, item %q: %s", progress, p.failure.node, p.failure.item, p.failure.condition.Message))
	case p.ready < p.chosen:
		return notPrefetched(v1alpha1.ReasonFetching, progress)
	case p.chosen < minNodes:
		return notPrefetched(v1alpha1.ReasonTooFewNodes, fmt.Sprintf(
			"only %d nodes have an agent, match prefetch.nodeSelector "+
				"and have no taint outside prefetch.tolerations, but %d are wanted", p.chosen, minNodes))
	}
	return metav1.Condition{
		Type: v1alpha1.ConditionPrefetched, Status: metav1.ConditionTrue,
		Reason: v1alpha1.ReasonCached, Message: progress,
	}
}

func notPrefetched(reason, message string) metav1.Condition {
	return metav1.Condition{
		Type: v1alpha1.ConditionPrefetched, Status: metav1.ConditionFalse, Reason: reason, Message: message,
	}
}
