package placement

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/controllers/share"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/inventory"
	"github.com/jobcache/jobcache/internal/job"
)

// errNotCheckedYet means that the data is not known yet, but probably will be within moments.
var errNotCheckedYet = errors.New("the sources have not answered yet")

// podData describes the data that a pod will read. section is set if the pod declares a split.
type podData struct {
	settings    v1alpha1.Placement
	section     *section
	cachedBytes *cachedBytes
	quota       amount.Quota
}

// dataOf works out what a pod will read. It uses the informer cache, and never waits for a source. An error explains
// why the pod gets no preferred nodes.
func (p *Placer) dataOf(ctx context.Context, pod *corev1.Pod) (podData, error) {
	name := job.LabelledCache(pod)
	if name == "" {
		return podData{}, fmt.Errorf("the pod has no label %s", v1alpha1.LabelUse)
	}
	jc, err := p.jobCache(ctx, pod.Namespace, name)
	if err != nil {
		return podData{}, err
	}
	data := podData{settings: jc.Spec.Placement}
	if data.settings.Strategy != v1alpha1.SoftAffinity {
		return podData{}, fmt.Errorf("the JobCache's strategy is now %s", data.settings.Strategy)
	}
	record, items, err := p.revisionFor(ctx, pod, name)
	if err != nil {
		return podData{}, err
	}
	if data.quota, err = p.Quotas.Of(ctx, pod.Namespace); err != nil {
		return podData{}, err
	}
	split, err := SplitOf(pod, record.MountPath)
	if err != nil {
		return podData{}, err
	}
	if split != nil {
		size := cmp.Or(split.SectionSize, data.settings.SectionSize.Value())
		if data.section, err = p.sectionOf(ctx, record, split, size); err != nil {
			return podData{}, err
		}
	}
	for _, other := range job.Caches(pod) {
		if other == name {
			continue
		}
		if _, more, err := p.revisionFor(ctx, pod, other); err == nil {
			items = append(items, more...)
		}
	}
	data.cachedBytes, err = p.cachedBytesMemo.of(ctx, p.Client, pod.Namespace, items)
	return data, err
}

func (p *Placer) jobCache(ctx context.Context, namespace, name string) (*v1alpha1.JobCache, error) {
	jc := &v1alpha1.JobCache{}
	err := share.Check(ctx, p.Client, namespace, name)
	if err == nil {
		err = p.Client.Get(ctx, job.Resolve(namespace, name), jc, client.UnsafeDisableDeepCopy)
	}
	if apierrors.IsNotFound(err) || fault.ReasonOf(err) == fault.NotFound {
		// The webhook found the JobCache, so it may just be too new for the informer cache.
		err = fmt.Errorf("JobCache %q is gone, or %w", name, errNotCheckedYet)
	}
	return jc, err
}

// revisionFor returns the revision that the pod's job is pinned to, or else the one that the last check found. It does
// not start a check, which would delay a new job by up to a second.
func (p *Placer) revisionFor(
	ctx context.Context, pod *corev1.Pod, name string,
) (*revision.Record, []content.Item, error) {
	podJob, _ := job.FromPod(pod)
	if pinned, err := p.Pinner.Cached(ctx, podJob, name); err == nil {
		return pinned.Record, pinned.Record.Revision(pinned.Serial).Items, nil
	}
	jc, err := p.jobCache(ctx, pod.Namespace, name)
	switch {
	case err != nil:
		return nil, nil, err
	case jc.Status.ObservedGeneration != jc.Generation:
		return nil, nil, errNotCheckedYet
	case !revision.Resolved(jc):
		return nil, nil, fmt.Errorf("JobCache %q is not resolved", name)
	}
	record, err := p.Revisions.Load(ctx, client.ObjectKeyFromObject(jc), jc.Status.Revision)
	if err != nil {
		return nil, nil, err
	}
	return record, record.Revision("").Items, nil
}

func (p *Placer) sectionOf(ctx context.Context, record *revision.Record, split *Split, size int64) (*section, error) {
	i := slices.IndexFunc(record.Items, func(item revision.Item) bool { return item.Name == split.Item })
	if i < 0 {
		return nil, fmt.Errorf("annotation %s: revision %s has no item %q",
			v1alpha1.AnnotationSplitOf, record.ID, split.Item)
	}
	item, file, offset := &record.Items[i], split.Path, split.Start
	if item.Directory != nil {
		files, err := p.directoryCache.get(ctx, record, item)
		if err == nil {
			file, offset, err = files.locate(file, offset)
		}
		if err != nil {
			return nil, fmt.Errorf("listing item %q: %w", item.Name, err)
		}
	}
	return &section{
		file:  path.Join(item.Name, file),
		index: offset / size,
		hash:  sectionHash(item.Origin, file, offset-offset%size),
	}, nil
}

// cachedBytes says how many bytes of a list of items each node has.
type cachedBytes struct {
	total int64
	nodes map[string]nodeBytes
	// needs has the nodes that have an entry of some item. All others need fullNeed.
	needs    map[string]need
	fullNeed need
}

// need is the room that a node must have for a list of items. An item that it has, but that no pod holds, counts as
// needed, since the node has counted it as room. largest is the largest item that it must fetch, and inQuota
// what the namespace's pods do not hold there yet.
type need struct{ total, largest, inQuota int64 }

func (c *cachedBytes) needOn(node string) need {
	if found, ok := c.needs[node]; ok {
		return found
	}
	return c.fullNeed
}

func needOf(namespace string, sizes []int64, states []inventory.State, held []*v1alpha1.CacheEntry) (n need) {
	for i, size := range sizes {
		if held[i] == nil {
			n.total += size
		}
		if held[i] == nil || !slices.ContainsFunc(held[i].Status.Jobs, func(j v1alpha1.JobReference) bool { return j.Namespace == namespace }) {
			n.inQuota += size
		}
		if states[i] < inventory.Fetching {
			n.largest = max(n.largest, size)
		}
	}
	return n
}

// nodeBytes is the size of the items that are ready on a node, and of those that it is fetching.
type nodeBytes struct{ ready, fetching int64 }

// score ranks a node that is still fetching the items below one that has them, but above one that has few of them.
func (h nodeBytes) score() float64 { return float64(h.ready) + 0.75*float64(h.fetching) }

const (
	// cachedBytesTTL lets a burst of pods share one count, since counting reads a CacheEntry for each item and node.
	cachedBytesTTL      = 250 * time.Millisecond
	cachedBytesMemoSize = 64
)

// cachedBytesMemo remembers recent counts, by their namespace and the keys of their items.
type cachedBytesMemo struct {
	mu     sync.Mutex
	recent *cache.LRUExpireCache
}

func (w *cachedBytesMemo) of(ctx context.Context, c client.Reader, namespace string, items []content.Item) (*cachedBytes, error) {
	key := []byte(namespace + "/")
	seen := map[content.Key]bool{}
	items = slices.DeleteFunc(slices.Clone(items), func(item content.Item) bool { // Items with one key are one entry.
		duplicate := seen[item.Key]
		seen[item.Key] = true
		return duplicate
	})
	for _, item := range items {
		key = append(key, item.Key...)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if found, ok := w.recent.Get(string(key)); ok {
		return found.(*cachedBytes), nil
	}
	states, err := inventory.Collect(ctx, c, items)
	if err != nil {
		return nil, err
	}
	found := &cachedBytes{nodes: make(map[string]nodeBytes, len(states.Nodes)), needs: make(map[string]need, len(states.Nodes))}
	found.fullNeed = needOf(namespace, states.Sizes, make([]inventory.State, len(items)), make([]*v1alpha1.CacheEntry, len(items)))
	size := func(i int) int64 { return max(items[i].Size, 1) } // An item of unknown size still counts.
	for i := range items {
		found.total += size(i)
	}
	for name, itemStates := range states.Nodes {
		held := nodeBytes{ready: states.OnDemandBytes[name]}
		for i, state := range itemStates {
			switch {
			case items[i].OnDemand:
			case state == inventory.Ready:
				held.ready += size(i)
			case state == inventory.Fetching:
				held.fetching += size(i)
			}
		}
		found.nodes[name], found.needs[name] = held, needOf(namespace, states.Sizes, itemStates, states.Held[name])
	}
	w.recent.Add(string(key), found, cachedBytesTTL)
	return found, nil
}
