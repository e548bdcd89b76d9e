// Package census reads, from CacheEntries, how far each node is with a list of items.
package census

import (
	"context"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// byKey indexes CacheEntries by each key that they serve.
const byKey = "key"

// State is how far a node is with one item. A later state overrides an earlier one.
type State uint8

// The states.
const (
	Absent State = iota
	Failed
	Fetching
	Ready
)

// Census is every node's state of every item.
type Census struct {
	// Nodes holds the states in the order of the items, for each node that has any.
	Nodes map[string][]State
	// OnDemandBytes is how much of the OnDemand items each node holds. Such an item is Ready long before it is whole.
	OnDemandBytes map[string]int64
	// Bad is set if some node found an item's bytes at fault, and none has that item ready.
	Bad *Bad
}

// Bad is a node's complaint about an item.
type Bad struct {
	Item, Reason, Message string
}

// Index adds the index that Take needs to the cache.
func Index(ctx context.Context, indexer client.FieldIndexer) error {
	return indexer.IndexField(ctx, &v1alpha1.CacheEntry{}, byKey, func(object client.Object) []string {
		return Keys(object.(*v1alpha1.CacheEntry))
	})
}

// Keys returns the keys under which an entry is found.
func Keys(entry *v1alpha1.CacheEntry) []string {
	if entry.Spec.DigestKey != "" && StateOf(entry) == Ready {
		return []string{entry.Spec.Key, entry.Spec.DigestKey}
	}
	return []string{entry.Spec.Key}
}

// StateOf reads an entry's Ready condition.
func StateOf(entry *v1alpha1.CacheEntry) State {
	switch ready := condition(entry); {
	case ready.Reason == "":
		return Absent
	case ready.Status == metav1.ConditionTrue:
		return Ready
	case ready.Reason == v1alpha1.ReasonFetching:
		return Fetching
	}
	return Failed
}

func condition(entry *v1alpha1.CacheEntry) metav1.Condition {
	if ready := meta.FindStatusCondition(entry.Status.Conditions, v1alpha1.ConditionReady); ready != nil {
		return *ready
	}
	return metav1.Condition{}
}

// StateChanged drops the updates of a CacheEntry that only report progress or jobs.
var StateChanged = predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
	return condition(e.ObjectOld.(*v1alpha1.CacheEntry)).Reason != condition(e.ObjectNew.(*v1alpha1.CacheEntry)).Reason
}}

// Take counts from the cache.
func Take(ctx context.Context, cache client.Reader, items []content.Item) (Census, error) {
	census := Census{Nodes: map[string][]State{}, OnDemandBytes: map[string]int64{}}
	for i, item := range items {
		entries, err := serving(ctx, cache, item.Entry)
		if err != nil {
			return Census{}, err
		}
		var complaint *v1alpha1.CacheEntry
		good := false
		for e := range entries {
			entry := &entries[e]
			state := StateOf(entry)
			if census.Nodes[entry.Spec.NodeName] == nil {
				census.Nodes[entry.Spec.NodeName] = make([]State, len(items))
			}
			census.Nodes[entry.Spec.NodeName][i] = max(census.Nodes[entry.Spec.NodeName][i], state)
			if item.OnDemand && state == Ready {
				census.OnDemandBytes[entry.Spec.NodeName] += min(entry.Status.DiskBytes, max(item.Size, 0))
			}
			good = good || state == Ready
			// The first by name, so that the same entries always give the same message.
			if fault.Reason(condition(entry).Reason).Is(fault.BadContent) && (complaint == nil || entry.Name < complaint.Name) {
				complaint = entry
			}
		}
		if complaint != nil && !good && census.Bad == nil {
			census.Bad = &Bad{Item: item.Name, Reason: condition(complaint).Reason, Message: condition(complaint).Message}
		}
	}
	return census, nil
}

// serving returns the CacheEntries that serve entry. They are the cache's own: do not change them.
func serving(ctx context.Context, cache client.Reader, entry content.Entry) ([]v1alpha1.CacheEntry, error) {
	var all []v1alpha1.CacheEntry
	for _, key := range []content.Key{entry.Key, entry.DigestKey} {
		if key == "" {
			continue
		}
		var list v1alpha1.CacheEntryList
		if err := cache.List(ctx, &list, client.MatchingFields{byKey: string(key)}, client.UnsafeDisableDeepCopy); err != nil {
			return nil, err
		}
		if all == nil {
			all = list.Items
		} else {
			all = append(all, list.Items...)
		}
	}
	return all, nil
}

// Overall is a node's state with all the items: Absent if it lacks some and is doing nothing about it.
func Overall(states []State) State {
	var has [Ready + 1]bool
	for _, state := range states {
		has[state] = true
	}
	switch {
	case has[Failed]:
		return Failed
	case has[Fetching]:
		return Fetching
	case has[Absent] || !has[Ready]:
		return Absent
	}
	return Ready
}

// Counts sums the nodes up.
func (c Census) Counts() v1alpha1.NodeCounts {
	var count [Ready + 1]int32
	for _, states := range c.Nodes {
		count[Overall(states)]++
	}
	return v1alpha1.NodeCounts{Ready: count[Ready], Fetching: count[Fetching], Failed: count[Failed]}
}
