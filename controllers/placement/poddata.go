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
	"github.com/jobcache/jobcache/controllers/census"
	"github.com/jobcache/jobcache/controllers/job"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
)

// errNotYet is worth a short wait.
var errNotYet = errors.New("the sources have not answered yet")

// demand is the data that a pod will read. It has a section or warmth.
type demand struct {
	settings v1alpha1.Placement
	section  *section
	warmth   *warmth
}

// demandOf reads the informers' cache and asks no source. Its errors say why the pod cannot be steered.
func (p *Placer) demandOf(ctx context.Context, pod *corev1.Pod) (demand, error) {
	name := pod.Labels[v1alpha1.LabelUse]
	if name == "" {
		return demand{}, fmt.Errorf("the pod has no label %s", v1alpha1.LabelUse)
	}
	jc, err := p.jobCache(ctx, pod.Namespace, name)
	if err != nil {
		return demand{}, err
	}
	wanted := demand{settings: jc.Spec.Placement}
	if wanted.settings.Strategy != v1alpha1.SoftAffinity {
		return demand{}, fmt.Errorf("the JobCache's strategy is now %s", wanted.settings.Strategy)
	}
	record, items, err := p.revisionFor(ctx, pod, name)
	if err != nil {
		return demand{}, err
	}
	split, err := SplitOf(pod, record.MountPath)
	if err != nil {
		return demand{}, err
	}
	if split != nil {
		wanted.section, err = p.sectionOf(ctx, record, split, cmp.Or(split.SectionSize, wanted.settings.SectionSize.Value()))
		return wanted, err
	}
	for _, other := range job.Caches(pod) {
		if other == name {
			continue
		}
		if _, more, err := p.revisionFor(ctx, pod, other); err == nil {
			items = append(items, more...)
		}
	}
	wanted.warmth, err = p.warmths.of(ctx, p.Client, items)
	return wanted, err
}

func (p *Placer) jobCache(ctx context.Context, namespace, name string) (*v1alpha1.JobCache, error) {
	jc := &v1alpha1.JobCache{}
	err := p.Client.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, jc, client.UnsafeDisableDeepCopy)
	if apierrors.IsNotFound(err) { // the webhook saw it, so it may be too new for the cache
		err = fmt.Errorf("JobCache %q is gone, or %w", name, errNotYet)
	}
	return jc, err
}

// revisionFor returns the job's revision, or else that of the last check. A check of its own would cost a new job up to a second.
func (p *Placer) revisionFor(ctx context.Context, pod *corev1.Pod, name string) (*revision.Record, []content.Item, error) {
	podsJob, _ := job.Stamped(pod)
	if pinned, err := p.Pinner.Cached(ctx, podsJob, name); err == nil {
		return pinned.Record, pinned.Record.Revision(pinned.Serial).Items, nil
	}
	jc, err := p.jobCache(ctx, pod.Namespace, name)
	switch {
	case err != nil:
		return nil, nil, err
	case jc.Status.ObservedGeneration != jc.Generation:
		return nil, nil, errNotYet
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
		return nil, fmt.Errorf("annotation %s: revision %s has no item %q", v1alpha1.AnnotationSplitOf, record.ID, split.Item)
	}
	item, file, offset := &record.Items[i], split.Path, split.Start
	if item.Directory != nil {
		files, err := p.directories.get(ctx, record, item)
		if err == nil {
			file, offset, err = files.locate(file, offset)
		}
		if err != nil {
			return nil, fmt.Errorf("listing item %q: %w", item.Name, err)
		}
	}
	return &section{file: path.Join(item.Name, file), index: offset / size, hash: sectionHash(item.Origin, file, offset-offset%size)}, nil
}

// warmth says how much of a list of items each node has.
type warmth struct {
	total int64
	nodes map[string]holding
}

type holding struct{ ready, fetching int64 }

// worth ranks a node that is still fetching below one that is done, and above one that has little.
func (h holding) worth() float64 { return float64(h.ready) + 0.75*float64(h.fetching) }

const (
	// keepWarmth lets the pods of a burst share one census, which reads an object for each item and node.
	keepWarmth  = 250 * time.Millisecond
	warmthsKept = 64
)

type warmths struct {
	mu     sync.Mutex
	recent *cache.LRUExpireCache
}

func (w *warmths) of(ctx context.Context, c client.Reader, items []content.Item) (*warmth, error) {
	var key []byte
	for _, item := range items {
		key = append(key, item.Key...)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if found, ok := w.recent.Get(string(key)); ok {
		return found.(*warmth), nil
	}
	taken, err := census.Take(ctx, c, items)
	if err != nil {
		return nil, err
	}
	found := &warmth{nodes: make(map[string]holding, len(taken.Nodes))}
	size := func(i int) int64 { return max(items[i].Size, 1) } // an item of unknown size still counts
	for i := range items {
		found.total += size(i)
	}
	for name, states := range taken.Nodes {
		held := holding{ready: taken.OnDemandBytes[name]}
		for i, state := range states {
			switch {
			case items[i].OnDemand:
			case state == census.Ready:
				held.ready += size(i)
			case state == census.Fetching:
				held.fetching += size(i)
			}
		}
		found.nodes[name] = held
	}
	w.recent.Add(string(key), found, keepWarmth)
	return found, nil
}
