package prefetch

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/census"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// plan is what it takes to get from the requests that stand to the chosen nodes holding the items.
type plan struct {
	request  []wanted
	withdraw []*v1alpha1.CacheEntry
	// chosen and ready count nodes.
	chosen, ready int
	// failure is one node's complaint, the same for the same entries.
	failure *failure
}

type wanted struct {
	node  *corev1.Node
	entry content.Entry
}

type failure struct {
	node, item string
	condition  *metav1.Condition
}

func makePlan(nodes []corev1.Node, items []content.Item, asked requests) plan {
	p := plan{chosen: len(nodes)}
	current := map[content.Key]bool{}
	items = slices.DeleteFunc(slices.Clone(items), func(item content.Item) bool {
		twice := current[item.Key]
		current[item.Key] = true
		return twice
	})
	// An older revision stays on a chosen node until the new one is whole there, unless it is in the way.
	keepsOlder := map[string]bool{}
	for i := range nodes {
		whole, cramped := p.fill(&nodes[i], items, asked[nodes[i].Name])
		if keepsOlder[nodes[i].Name] = !whole && !cramped; whole {
			p.ready++
		}
	}
	for node, objects := range asked {
		older, chosen := keepsOlder[node]
		for key, object := range objects {
			if !chosen || !current[key] && (!older || census.StateOf(object) != census.Ready) {
				p.withdraw = append(p.withdraw, object)
			}
		}
	}
	return p
}

// halt is the plan while the spec or a source is at fault. Nodes keep what they have, so that a slip
// in an edit empties no cache, and stop trying for the rest.
func halt(asked requests) (p plan) {
	for _, objects := range asked {
		for _, object := range objects {
			if census.StateOf(object) != census.Ready {
				p.withdraw = append(p.withdraw, object)
			}
		}
	}
	return p
}

func (p *plan) fill(node *corev1.Node, items []content.Item, asked map[content.Key]*v1alpha1.CacheEntry) (whole, cramped bool) {
	whole = true
	for _, item := range items {
		object := asked[item.Key]
		if object == nil {
			p.request, whole = append(p.request, wanted{node, item.Entry}), false
			continue
		}
		state := census.StateOf(object)
		whole = whole && state == census.Ready
		if state == census.Failed {
			condition := meta.FindStatusCondition(object.Status.Conditions, v1alpha1.ConditionReady)
			cramped = cramped || condition.Reason == string(fault.NoSpace)
			if p.failure == nil || node.Name < p.failure.node {
				p.failure = &failure{node.Name, item.Name, condition}
			}
		}
	}
	return whole, cramped
}

// condition sums the plan up, for a JobCache that wants at least this many nodes.
func (p *plan) condition(revision string, least int) metav1.Condition {
	progress := fmt.Sprintf("%d of %d nodes hold revision %s", p.ready, p.chosen, revision)
	switch {
	case p.failure != nil:
		return notPrefetched(p.failure.condition.Reason, fmt.Sprintf("%s; on %s, item %q: %s", progress, p.failure.node, p.failure.item, p.failure.condition.Message))
	case p.ready < p.chosen:
		return notPrefetched(v1alpha1.ReasonFetching, progress)
	case p.chosen < least:
		return notPrefetched(v1alpha1.ReasonTooFewNodes, fmt.Sprintf(
			"only %d nodes have an agent, match prefetch.nodeSelector and have no taint outside prefetch.tolerations, and %d are wanted", p.chosen, least))
	}
	return metav1.Condition{Type: v1alpha1.ConditionPrefetched, Status: metav1.ConditionTrue, Reason: v1alpha1.ReasonCached, Message: progress}
}

func notPrefetched(reason, message string) metav1.Condition {
	return metav1.Condition{Type: v1alpha1.ConditionPrefetched, Status: metav1.ConditionFalse, Reason: reason, Message: message}
}
