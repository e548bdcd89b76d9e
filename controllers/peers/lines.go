// Package peers puts the nodes that fetch an entry in one line, which every replica sees alike.
//
// A node joins by a write to its CacheEntry, and that write's resourceVersion is its ticket. A watch brings
// writes in order, so a replica that has seen a ticket has seen all earlier ones, however far it lags.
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
	// annotationJoined gets a new random value each time that the node joins the line. Only such a node may serve peers.
	annotationJoined = "jobcache.dev/joined"
	// annotationFrom is fromPeers when the node joins, and fromOrigin once it is sent to the origin.
	// A node that joined in an earlier release has none, and counts as sent to the origin.
	annotationFrom        = "jobcache.dev/from"
	fromPeers, fromOrigin = "peers", "origin"
	// annotationManifest is the digest of the entry's recorded manifest, on each node that has it.
	annotationManifest = "jobcache.dev/manifest"
)

// Lines is what this replica's watch has shown of who holds each entry, and who is fetching it.
type Lines struct {
	client client.Client
	synced <-chan struct{}

	mu    sync.Mutex
	lines map[string]line
	// unrecorded has the keys of the entries that have a manifest which is not recorded.
	unrecorded sets.Set[string]
	// seen is the newest resourceVersion so far. advanced, if set, is closed when it grows.
	seen     uint64
	advanced chan struct{}
}

// line has an entry's members by node.
type line map[string]member

// member is a node that holds an entry, or is fetching it.
type member struct {
	// ticket is 0 for a node that was whole before this replica started.
	ticket uint64
	joined time.Time
	// whole, packed and manifest are what the node reports. packed is false if it has lost an archive as published.
	whole, packed bool
	manifest      string
	// fromOrigin and recorded are what the controller has written.
	fromOrigin, recorded bool
}

// Watch returns Lines that follow the cache.
func Watch(ctx context.Context, informers cache.Informers, c client.Client) (*Lines, error) {
	l := &Lines{client: c, lines: map[string]line{}, unrecorded: sets.New[string]()}
	_, slicesErr := informers.GetInformer(ctx, &discoveryv1.EndpointSlice{})
	entries, err := informers.GetInformer(ctx, &v1alpha1.CacheEntry{})
	if err := errors.Join(err, slicesErr); err != nil {
		return nil, err
	}
	registration, err := entries.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		AddFunc:    func(now any) { l.observe(&v1alpha1.CacheEntry{}, now.(*v1alpha1.CacheEntry)) },
		UpdateFunc: func(before, now any) { l.observe(before.(*v1alpha1.CacheEntry), now.(*v1alpha1.CacheEntry)) },
		DeleteFunc: func(gone any) {
			if unknown, ok := gone.(toolscache.DeletedFinalStateUnknown); ok {
				gone = unknown.Obj
			}
			l.mu.Lock()
			defer l.mu.Unlock()
			l.leave(gone.(*v1alpha1.CacheEntry))
		},
	})
	if err != nil {
		return nil, err
	}
	l.synced = registration.HasSyncedChecker().Done()
	return l, nil
}

// reported is the part of a CacheEntry's status that decides its node's place.
type reported struct {
	state     inventory.State
	readyTime int64
	packed    bool
	manifest  string
}

func reportedBy(entry *v1alpha1.CacheEntry) reported {
	r := reported{
		state: inventory.StateOf(entry), manifest: entry.Status.ManifestDigest,
		packed: entry.Spec.Type != string(content.Archive) || entry.Status.PackedBytes > 0,
	}
	if entry.Status.ReadyTime != nil {
		r.readyTime = entry.Status.ReadyTime.Unix()
	}
	return r
}

func (l *Lines) observe(before, now *v1alpha1.CacheEntry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	version, _ := strconv.ParseUint(now.ResourceVersion, 10, 64) // Join reports one that is no number.
	status := reportedBy(now)
	m, isMember := l.lines[now.Spec.Key][now.Spec.NodeName]
	switch {
	case status == reportedBy(before) || status.state == inventory.Absent || status.state == inventory.Fetching:
		// The status at the time of a join is that of an earlier try, so it counts only once it changes.
		if now.Annotations[annotationJoined] != before.Annotations[annotationJoined] {
			m, isMember = member{ticket: version, joined: time.Now()}, true
		} else if status.state == inventory.Fetching && m.whole {
			isMember = false
		}
	case status.state == inventory.Ready:
		m, isMember = member{ticket: m.ticket, whole: true, packed: status.packed, manifest: status.manifest}, true
	default:
		isMember = false
	}
	if isMember && now.Annotations[annotationJoined] != "" {
		m.fromOrigin = now.Annotations[annotationFrom] != fromPeers
		m.recorded = m.manifest != "" && m.manifest == now.Annotations[annotationManifest]
		l.enter(now, m)
	} else {
		l.leave(now)
	}
	l.seen = max(l.seen, version)
	if l.advanced != nil {
		close(l.advanced)
		l.advanced = nil
	}
}

func (l *Lines) enter(entry *v1alpha1.CacheEntry, m member) {
	key := entry.Spec.Key
	if l.lines[key] == nil {
		l.lines[key] = line{}
	}
	l.lines[key][entry.Spec.NodeName] = m
	if m.manifest != "" && !m.recorded {
		l.unrecorded.Insert(key)
	}
}

func (l *Lines) leave(entry *v1alpha1.CacheEntry) {
	key := entry.Spec.Key
	delete(l.lines[key], entry.Spec.NodeName)
	if len(l.lines[key]) == 0 {
		delete(l.lines, key)
		l.unrecorded.Delete(key)
	}
}

// lineOf returns a copy of an entry's line.
func (l *Lines) lineOf(key content.Key) line {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.lines[string(key)])
}

// Join puts a node at the end of an entry's line, and returns its ticket.
func (l *Lines) Join(ctx context.Context, nodeName string, entry content.Entry) (uint64, error) {
	var node corev1.Node
	if err := l.client.Get(ctx, client.ObjectKey{Name: nodeName}, &node); err != nil {
		return 0, err
	}
	annotations := map[string]string{annotationJoined: rand.Text(), annotationFrom: fromPeers}
	version, err := l.annotate(ctx, nodeName, entry.Key, annotations)
	if apierrors.IsNotFound(err) { // The agent is making it at this very moment.
		object := entryobject.New(&node, entry)
		object.Annotations = annotations
		err = l.client.Create(ctx, object)
		version = object.ResourceVersion
		if apierrors.IsAlreadyExists(err) {
			version, err = l.annotate(ctx, nodeName, entry.Key, annotations)
		}
	}
	if err != nil {
		return 0, err
	}
	return strconv.ParseUint(version, 10, 64)
}

// SendToOrigin notes that a node in line gets its bytes from the origin, so that its manifest can be trusted.
func (l *Lines) SendToOrigin(ctx context.Context, node string, key content.Key) error {
	_, err := l.annotate(ctx, node, key, map[string]string{annotationFrom: fromOrigin})
	return err
}

// annotate returns the CacheEntry's new resourceVersion.
func (l *Lines) annotate(ctx context.Context, node string, key content.Key, annotations map[string]string) (string, error) {
	object := &v1alpha1.CacheEntry{ObjectMeta: metav1.ObjectMeta{Name: v1alpha1.CacheEntryName(node, string(key))}}
	patch := client.MergeFrom(object.DeepCopy())
	object.Annotations = annotations
	err := l.client.Patch(ctx, object, patch)
	return object.ResourceVersion, err
}

// CatchUp waits until all tickets up to this one have been seen, and reports whether that came before the end of ctx.
func (l *Lines) CatchUp(ctx context.Context, ticket uint64) bool {
	for next := l.synced; ; {
		select {
		case <-next:
		case <-ctx.Done():
			return false
		}
		l.mu.Lock()
		if l.advanced == nil {
			l.advanced = make(chan struct{})
		}
		seen := l.seen
		next = l.advanced
		l.mu.Unlock()
		if seen >= ticket {
			return true
		}
	}
}
