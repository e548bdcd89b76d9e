package report

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/localize"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	nodeInterval = 2 * time.Second
	// A change by less than one part in minorShare of the capacity waits for minorNodeDelay, since the free space of a
	// filesystem changes all the time.
	minorShare     = 100
	minorNodeDelay = 30 * time.Second
	// heartbeat lets a reader tell a quiet agent from one that cannot report.
	heartbeat     = 2 * time.Minute
	maxNamespaces = 512
)

// Node keeps the node's NodeCache up to date.
type Node struct {
	NodeName string
	Store    *store.Store
	Waiting  func() []localize.Waiting
	// Client's cache must hold only this node and its NodeCache.
	Client client.Client
}

// Start reports until ctx ends.
func (n *Node) Start(ctx context.Context) error {
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		if err := n.report(ctx); err != nil && ctx.Err() == nil {
			log.FromContext(ctx).V(2).Info("Could not write the NodeCache", "error", err)
		}
	}, nodeInterval, 0.1, true)
	return nil
}

func (n *Node) report(ctx context.Context) error {
	var node corev1.Node
	var object v1alpha1.NodeCache
	key := client.ObjectKey{Name: n.NodeName}
	if err := cmp.Or(n.Client.Get(ctx, key, &node), client.IgnoreNotFound(n.Client.Get(ctx, key, &object))); err != nil {
		return err
	}
	status := n.Status()
	if !isDue(object.Status, status) {
		return nil
	}
	object.Name, object.Status, object.Status.ReportTime = n.NodeName, status, metav1.Now()
	object.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}
	if object.ResourceVersion == "" {
		return n.Client.Create(ctx, &object)
	}
	return n.Client.Update(ctx, &object)
}

// Status describes the cache as it is now, with no reportTime.
func (n *Node) Status() v1alpha1.NodeCacheStatus {
	usage := n.Store.Usage()
	status := v1alpha1.NodeCacheStatus{
		CapacityBytes: usage.CapacityBytes, UsedBytes: usage.UsedBytes,
		RoomBytes: usage.RoomBytes, LargestRoomBytes: usage.LargestRoomBytes,
		Capacity: room.BytesText(usage.CapacityBytes), Used: room.BytesText(usage.UsedBytes), Room: room.BytesText(usage.RoomBytes),
	}
	byName := map[string]v1alpha1.NamespaceUsage{}
	for name, t := range usage.Tenants {
		byName[name] = v1alpha1.NamespaceUsage{PodBytes: t.Pods, PrefetchBytes: t.Prefetches, PageBytes: t.Pages, StoredBytes: t.Stored}
	}
	for _, waiting := range n.Waiting() {
		shown := byName[waiting.Namespace]
		switch waiting.Reason {
		case fault.QuotaExceeded:
			shown.VolumesOverQuota++
		case fault.NoSpace:
			shown.VolumesWithoutRoom++
		default:
			continue
		}
		byName[waiting.Namespace] = shown
	}
	size := func(name string) int64 { return max(byName[name].HeldBytes(), byName[name].StoredBytes) }
	names := slices.SortedFunc(maps.Keys(byName), func(a, b string) int { return cmp.Or(cmp.Compare(size(b), size(a)), cmp.Compare(a, b)) })
	for _, name := range slices.Sorted(slices.Values(names[:min(len(names), maxNamespaces)])) {
		shown := byName[name]
		shown.Name = name
		if quota := n.Store.QuotaBytes(name); quota != room.Unlimited {
			shown.QuotaBytes = &quota
		}
		status.Namespaces = append(status.Namespaces, shown)
	}
	return status
}

func isDue(written, now v1alpha1.NodeCacheStatus) bool {
	age := time.Since(written.ReportTime.Time).Abs()
	now.ReportTime = written.ReportTime
	if equality.Semantic.DeepEqual(written, now) {
		return age >= heartbeat
	}
	near := func(a, b int64) bool { return max(a-b, b-a) <= now.CapacityBytes/minorShare }
	minor := near(written.CapacityBytes, now.CapacityBytes) && near(written.UsedBytes, now.UsedBytes) &&
		near(written.RoomBytes, now.RoomBytes) && near(written.LargestRoomBytes, now.LargestRoomBytes) &&
		slices.EqualFunc(written.Namespaces, now.Namespaces, func(a, b v1alpha1.NamespaceUsage) bool {
			return a.Name == b.Name && near(a.PodBytes, b.PodBytes) && near(a.HeldBytes(), b.HeldBytes()) &&
				equality.Semantic.DeepEqual(a.QuotaBytes, b.QuotaBytes) &&
				a.VolumesOverQuota == b.VolumesOverQuota && a.VolumesWithoutRoom == b.VolumesWithoutRoom
		})
	return !minor || age >= minorNodeDelay
}
