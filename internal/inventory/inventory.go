// Package inventory reads CacheEntries to find the state of a list of items on each node.
package inventory

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// byKey indexes CacheEntries by each key that they serve.
const byKey = "key"

// State is the state of one item on one node. If several entries serve the item, the highest state counts.
type State uint8

// The states.
const (
	Absent State = iota
	Failed
	Fetching
	Ready
)

// Inventory is the state of every item on every node.
type Inventory struct {
	// Nodes maps a node's name to its states, in the order of the items. Nodes with no entry are left out.
	Nodes map[string][]State
	// Warning is what a node has found in the files of the first item that has something to warn of.
	Warning string
	// OnDemandBytes is how much of the OnDemand items each node has on disk. Such an item is Ready as soon as it can be
	// mounted, so its state does not tell.
	OnDemandBytes map[string]int64
	// Sizes has the room that each item takes before a pod starts. Once a node has an item, that is known for an archive.
	Sizes []int64
	// Held maps a node's name to each item's entry that a pod there uses or waits for, or to nil.
	Held map[string][]*v1alpha1.CacheEntry
	// BadContent is set if a node has found that an item's bytes are wrong, and no node has that item ready.
	BadContent *BadContent
}

// BadContent is a node's report that an item's bytes are wrong, such as a checksum mismatch.
type BadContent struct {
	Item, Reason, Message string
}

// Index adds the index that Collect needs to the informer cache.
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
	switch ready := readyCondition(entry); {
	case ready.Reason == "":
		return Absent
	case ready.Status == metav1.ConditionTrue:
		return Ready
	case ready.Reason == v1alpha1.ReasonFetching:
		return Fetching
	}
	return Failed
}

func readyCondition(entry *v1alpha1.CacheEntry) metav1.Condition {
	if ready := meta.FindStatusCondition(entry.Status.Conditions, v1alpha1.ConditionReady); ready != nil {
		return *ready
	}
	return metav1.Condition{}
}

// StateChanged drops the updates of a CacheEntry that only report progress or jobs.
var StateChanged = predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
	before, after := e.ObjectOld.(*v1alpha1.CacheEntry), e.ObjectNew.(*v1alpha1.CacheEntry)
	return readyCondition(before).Reason != readyCondition(after).Reason
}}

// Collect builds the inventory of items from the informer cache.
func Collect(ctx context.Context, cache client.Reader, items []content.Item) (Inventory, error) {
	inventory := Inventory{
		Nodes: map[string][]State{}, OnDemandBytes: map[string]int64{}, Sizes: make([]int64, len(items)), Held: map[string][]*v1alpha1.CacheEntry{},
	}
	for i, item := range items {
		inventory.Sizes[i] = min(max(item.EagerSize(), 0), amount.Unlimited)
		entries, err := entriesServing(ctx, cache, item.Entry)
		if err != nil {
			return Inventory{}, err
		}
		var badEntry *v1alpha1.CacheEntry
		readySomewhere := false
		for e := range entries {
			entry := &entries[e]
			node, state := entry.Spec.NodeName, StateOf(entry)
			if inventory.Nodes[node] == nil {
				inventory.Nodes[node], inventory.Held[node] = make([]State, len(items)), make([]*v1alpha1.CacheEntry, len(items))
			}
			if entry.Status.RefCount > 0 && state >= Fetching {
				inventory.Held[node][i] = entry
			}
			if !item.OnDemand && state == Ready {
				inventory.Sizes[i] = max(inventory.Sizes[i], min(entry.Status.DiskBytes, amount.Unlimited))
			}
			inventory.Nodes[node][i] = max(inventory.Nodes[node][i], state)
			if item.OnDemand && state == Ready {
				inventory.OnDemandBytes[node] += min(entry.Status.DiskBytes, max(item.Size, 0))
			}
			if warning := readyCondition(entry).Message; state == Ready && warning != "" && inventory.Warning == "" {
				inventory.Warning = fmt.Sprintf("item %q: %s", item.Name, warning)
			}
			readySomewhere = readySomewhere || state == Ready
			// Report the first entry by name, so that the same entries always give the same message.
			bad := fault.Reason(readyCondition(entry).Reason).Is(fault.BadContent)
			if bad && (badEntry == nil || entry.Name < badEntry.Name) {
				badEntry = entry
			}
		}
		if badEntry != nil && !readySomewhere && inventory.BadContent == nil {
			ready := readyCondition(badEntry)
			inventory.BadContent = &BadContent{Item: item.Name, Reason: ready.Reason, Message: ready.Message}
		}
	}
	return inventory, nil
}

// entriesServing returns the CacheEntries that serve entry. They are shared with the informer cache, so the caller must
// not change them.
func entriesServing(ctx context.Context, cache client.Reader, entry content.Entry) ([]v1alpha1.CacheEntry, error) {
	var all []v1alpha1.CacheEntry
	for _, key := range []content.Key{entry.Key, entry.DigestKey} {
		if key == "" {
			continue
		}
		var list v1alpha1.CacheEntryList
		err := cache.List(ctx, &list, client.MatchingFields{byKey: string(key)}, client.UnsafeDisableDeepCopy)
		if err != nil {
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

// Overall combines a node's states of all the items. It is Absent if the node lacks an item and is not fetching any.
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

// Counts returns how many nodes are in each overall state.
func (c Inventory) Counts() v1alpha1.NodeCounts {
	var count [Ready + 1]int32
	for _, states := range c.Nodes {
		count[Overall(states)]++
	}
	return v1alpha1.NodeCounts{Ready: count[Ready], Fetching: count[Fetching], Failed: count[Failed]}
}
