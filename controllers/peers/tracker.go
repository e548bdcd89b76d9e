// Package peers tracks which nodes have or are fetching each entry, in an order that all replicas agree on.
//
// When a node starts a fetch, the controller writes to the node's CacheEntry, and the resourceVersion of that write is
// the node's ticket. A watch delivers writes in order, so a replica that has seen one ticket has seen all earlier ones,
// however far it lags.
package peers

import (
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/entryobject"
	"github.com/jobcache/jobcache/internal/inventory"
)

// The controller's annotations on a CacheEntry. The chart's admission policy keeps agents from writing them.
const (
	// annotationJoined gets a new random value each time that the node gets a ticket. A node without it may not serve
	// the entry to peers.
	annotationJoined = "jobcache.dev/joined"
	// annotationFrom is fromPeers when the node joins, and fromOrigin once it is sent to the origin.
	// A node that joined in an earlier release has none, and counts as sent to the origin.
	annotationFrom        = "jobcache.dev/from"
	fromPeers, fromOrigin = "peers", "origin"
	// annotationManifest is the digest of the entry's recorded manifest, on each node that has it.
	annotationManifest = "jobcache.dev/manifest"
)

// Tracker follows the CacheEntries, to know which nodes have each entry and which are fetching it.
type Tracker struct {
	client client.Client
	synced <-chan struct{}

	mu      sync.Mutex
	members map[string]memberSet
	// unrecorded has the keys of the entries for which RecordManifests may have something to write.
	unrecorded sets.Set[string]
	// seen is the newest resourceVersion that the watch has delivered. If advanced is set, the next event closes it.
	seen     uint64
	advanced chan struct{}
}

// memberSet has an entry's members by node name.
type memberSet map[string]member

// member is a node that holds an entry, or is fetching it.
type member struct {
	// ticket is 0 for a node whose copy was complete before this replica started.
	ticket uint64
	joined time.Time
	// complete, packed and manifest come from the node's report. packed is false if the node has only the unpacked
	// files of an archive, and not the archive itself.
	complete, packed bool
	manifest         string
	// fromOrigin and recorded come from the controller's annotations.
	fromOrigin, recorded bool
}

// Watch returns a Tracker that follows the informer cache.
func Watch(ctx context.Context, informers cache.Informers, c client.Client) (*Tracker, error) {
	t := &Tracker{client: c, members: map[string]memberSet{}, unrecorded: sets.New[string]()}
	_, slicesErr := informers.GetInformer(ctx, &discoveryv1.EndpointSlice{})
	entries, err := informers.GetInformer(ctx, &v1alpha1.CacheEntry{})
	if err := errors.Join(err, slicesErr); err != nil {
		return nil, err
	}
	registration, err := entries.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		AddFunc:    func(now any) { t.observe(&v1alpha1.CacheEntry{}, now.(*v1alpha1.CacheEntry)) },
		UpdateFunc: func(before, now any) { t.observe(before.(*v1alpha1.CacheEntry), now.(*v1alpha1.CacheEntry)) },
		DeleteFunc: func(gone any) {
			if unknown, ok := gone.(toolscache.DeletedFinalStateUnknown); ok {
				gone = unknown.Obj
			}
			t.mu.Lock()
			defer t.mu.Unlock()
			t.removeMember(gone.(*v1alpha1.CacheEntry))
		},
	})
	if err != nil {
		return nil, err
	}
	t.synced = registration.HasSyncedChecker().Done()
	return t, nil
}

// nodeReport is the part of a CacheEntry's status that decides whether its node is a member.
type nodeReport struct {
	state     inventory.State
	readyTime int64
	packed    bool
	manifest  string
}

func reportOf(entry *v1alpha1.CacheEntry) nodeReport {
	r := nodeReport{
		state: inventory.StateOf(entry), manifest: entry.Status.ManifestDigest,
		packed: entry.Spec.Type != string(content.Archive) || entry.Status.PackedBytes > 0,
	}
	if entry.Status.ReadyTime != nil {
		r.readyTime = entry.Status.ReadyTime.Unix()
	}
	return r
}

// observe updates an entry's members after one of its CacheEntries has changed.
func (t *Tracker) observe(before, now *v1alpha1.CacheEntry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	version, _ := strconv.ParseUint(now.ResourceVersion, 10, 64) // Join fails if a version is not a number.
	status := reportOf(now)
	m, isMember := t.members[now.Spec.Key][now.Spec.NodeName]
	switch {
	case status == reportOf(before) || status.state == inventory.Absent || status.state == inventory.Fetching:
		// When a node joins, its status still describes an earlier attempt, so the status counts only once it changes.
		if now.Annotations[annotationJoined] != before.Annotations[annotationJoined] {
			m = member{ticket: version, joined: time.Now()}
			isMember = true
		} else if status.state == inventory.Fetching && m.complete {
			isMember = false
		}
	case status.state == inventory.Ready:
		m = member{ticket: m.ticket, complete: true, packed: status.packed, manifest: status.manifest}
		isMember = true
	default:
		isMember = false
	}
	if isMember && now.Annotations[annotationJoined] != "" {
		m.fromOrigin = now.Annotations[annotationFrom] != fromPeers
		m.recorded = m.manifest != "" && m.manifest == now.Annotations[annotationManifest]
		t.setMember(now, m)
	} else {
		t.removeMember(now)
	}
	t.seen = max(t.seen, version)
	if t.advanced != nil {
		close(t.advanced)
		t.advanced = nil
	}
}

func (t *Tracker) setMember(entry *v1alpha1.CacheEntry, m member) {
	key := entry.Spec.Key
	if t.members[key] == nil {
		t.members[key] = memberSet{}
	}
	t.members[key][entry.Spec.NodeName] = m
	if m.manifest != "" && !m.recorded {
		t.unrecorded.Insert(key)
	}
}

func (t *Tracker) removeMember(entry *v1alpha1.CacheEntry) {
	key := entry.Spec.Key
	delete(t.members[key], entry.Spec.NodeName)
	if len(t.members[key]) == 0 {
		delete(t.members, key)
		t.unrecorded.Delete(key)
	}
}

// membersOf returns a copy of an entry's members.
func (t *Tracker) membersOf(key content.Key) memberSet {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.members[string(key)])
}

// Join makes a node the newest member for an entry, and returns its ticket.
func (t *Tracker) Join(ctx context.Context, nodeName string, entry content.Entry) (uint64, error) {
	var node corev1.Node
	if err := t.client.Get(ctx, client.ObjectKey{Name: nodeName}, &node); err != nil {
		return 0, err
	}
	annotations := map[string]string{annotationJoined: rand.Text(), annotationFrom: fromPeers}
	version, err := t.annotate(ctx, nodeName, entry.Key, annotations)
	if apierrors.IsNotFound(err) { // The agent may be creating the object right now.
		object := entryobject.New(&node, entry)
		object.Annotations = annotations
		err = t.client.Create(ctx, object)
		version = object.ResourceVersion
		if apierrors.IsAlreadyExists(err) {
			version, err = t.annotate(ctx, nodeName, entry.Key, annotations)
		}
	}
	if err != nil {
		return 0, err
	}
	return strconv.ParseUint(version, 10, 64)
}

// SendToOrigin records that a member downloads from the origin, so that its manifest can be trusted.
func (t *Tracker) SendToOrigin(ctx context.Context, node string, key content.Key) error {
	_, err := t.annotate(ctx, node, key, map[string]string{annotationFrom: fromOrigin})
	return err
}

// annotate sets annotations on a node's CacheEntry, and returns its new resourceVersion.
func (t *Tracker) annotate(
	ctx context.Context, node string, key content.Key, annotations map[string]string,
) (string, error) {
	object := &v1alpha1.CacheEntry{ObjectMeta: metav1.ObjectMeta{Name: v1alpha1.CacheEntryName(node, string(key))}}
	patch := client.MergeFrom(object.DeepCopy())
	object.Annotations = annotations
	err := t.client.Patch(ctx, object, patch)
	return object.ResourceVersion, err
}

// CatchUp waits until this replica has seen all tickets up to the given one. It returns false if ctx ends first.
func (t *Tracker) CatchUp(ctx context.Context, ticket uint64) bool {
	for next := t.synced; ; {
		select {
		case <-next:
		case <-ctx.Done():
			return false
		}
		t.mu.Lock()
		if t.advanced == nil {
			t.advanced = make(chan struct{})
		}
		seen := t.seen
		next = t.advanced
		t.mu.Unlock()
		if seen >= ticket {
			return true
		}
	}
}
