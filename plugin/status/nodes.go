package status

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/inventory"
)

// Node is one node's progress with the current revision.
type Node struct {
	Name string `json:"name"`
	// State is Ready, Fetching, Failed or Partial. A Partial node has some of the items and is not fetching the others.
	State string `json:"state"`
	// DoneBytes and TotalBytes leave out the items that are read on demand.
	DoneBytes      int64 `json:"doneBytes"`
	TotalBytes     int64 `json:"totalBytes"`
	BytesPerSecond int64 `json:"bytesPerSecond,omitempty"`
	SecondsLeft    int64 `json:"secondsLeft,omitempty"`
	// PeerBytes is the size of the items that came from other nodes.
	PeerBytes int64 `json:"peerBytes,omitempty"`
	// OnDemandBytes is what the node keeps of the items that are read on demand.
	OnDemandBytes int64  `json:"onDemandBytes,omitempty"`
	Message       string `json:"message,omitempty"`

	// began is when the oldest running fetch started, and fetched is how many bytes the running fetches have received.
	began   time.Time
	fetched int64
	// sizeUnknown is set while the node lacks an item whose source does not state its size.
	sizeUnknown bool
}

var stateNames = map[inventory.State]string{
	inventory.Absent: "Partial", inventory.Failed: "Failed", inventory.Fetching: "Fetching", inventory.Ready: "Ready",
}

// Serves reports whether an entry holds an item.
func Serves(entry *v1alpha1.CacheEntry, item v1alpha1.ItemStatus) bool {
	return slices.ContainsFunc(inventory.Keys(entry), func(key string) bool {
		return slices.Contains(item.Keys, key)
	})
}

func nodesOf(jc *v1alpha1.JobCache, entries []v1alpha1.CacheEntry) (nodes []Node) {
	items, byKey := jc.Status.Items, map[string][]int{}
	for i, item := range items {
		for _, key := range item.Keys {
			byKey[key] = append(byKey[key], i)
		}
	}
	best := map[string][]*v1alpha1.CacheEntry{} // best has, for each node and item, the entry with the highest state.
	for e := range entries {
		entry := &entries[e]
		for _, key := range inventory.Keys(entry) {
			for _, i := range byKey[key] {
				if best[entry.Spec.NodeName] == nil {
					best[entry.Spec.NodeName] = make([]*v1alpha1.CacheEntry, len(items))
				}
				held := &best[entry.Spec.NodeName][i]
				if *held == nil || inventory.StateOf(*held) < inventory.StateOf(entry) {
					*held = entry
				}
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(best)) {
		node, states := Node{Name: name}, make([]inventory.State, len(items))
		for i, item := range items {
			onDemand := i < len(jc.Spec.Files) && jc.Spec.Files[i].FetchPolicy == v1alpha1.OnDemand
			states[i] = node.add(item, onDemand, cmp.Or(best[name][i], &v1alpha1.CacheEntry{}))
		}
		node.State = stateNames[inventory.Overall(states)]
		nodes = append(nodes, node)
	}
	return nodes
}

func (n *Node) add(item v1alpha1.ItemStatus, onDemand bool, entry *v1alpha1.CacheEntry) inventory.State {
	state := inventory.StateOf(entry)
	ready := meta.FindStatusCondition(entry.Status.Conditions, v1alpha1.ConditionReady)
	size := *cmp.Or(item.SizeBytes, &entry.Status.FetchedBytes)
	if state == inventory.Failed {
		n.Message = fmt.Sprintf("%s: item %q: %s", ready.Reason, item.Name, ready.Message)
	}
	if onDemand {
		n.OnDemandBytes += entry.Status.DiskBytes
		return state
	}
	n.TotalBytes += size
	n.sizeUnknown = n.sizeUnknown || item.SizeBytes == nil && state != inventory.Ready
	switch state {
	case inventory.Ready:
		n.DoneBytes += size
		if entry.Status.FetchedFrom == v1alpha1.FetchedFromPeer {
			n.PeerBytes += size
		}
	case inventory.Fetching:
		n.DoneBytes += min(entry.Status.FetchedBytes, size)
		n.fetched += entry.Status.FetchedBytes
		if n.began.IsZero() || ready.LastTransitionTime.Time.Before(n.began) {
			n.began = ready.LastTransitionTime.Time
		}
	}
	return state
}

// rateWindow is the time over which a rate is averaged. It spans several of an agent's progress reports.
const rateWindow = 10 * time.Second

type sample struct {
	at   time.Time
	done int64
}

// rateMeter has the recent progress of each node that is fetching.
type rateMeter map[string][]sample

// measure sets each node's rate and time left. It averages over rateWindow once it has samples that old, and until then
// over the time since the fetch began.
func (m rateMeter) measure(nodes []Node, now time.Time) {
	for i := range nodes {
		n := &nodes[i]
		samples := m[n.Name]
		if n.began.IsZero() || len(samples) > 0 && n.DoneBytes < samples[len(samples)-1].done {
			samples = nil
		}
		m[n.Name] = samples
		if n.began.IsZero() {
			continue
		}
		for len(samples) > 1 && now.Sub(samples[1].at) >= rateWindow {
			samples = samples[1:]
		}
		from := sample{n.began, n.DoneBytes - n.fetched}
		if len(samples) > 0 && now.Sub(samples[0].at) >= rateWindow {
			from = samples[0]
		}
		m[n.Name] = append(samples, sample{now, n.DoneBytes})
		n.BytesPerSecond = int64(float64(n.DoneBytes-from.done) / max(now.Sub(from.at).Seconds(), 1))
		if n.BytesPerSecond > 0 && !n.sizeUnknown {
			n.SecondsLeft = (n.TotalBytes - n.DoneBytes + n.BytesPerSecond - 1) / n.BytesPerSecond
		}
	}
}
