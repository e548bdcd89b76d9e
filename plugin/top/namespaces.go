package top

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/plugin/session"
)

// NamespaceReport is what -o prints for namespaces.
type NamespaceReport struct {
	Namespaces []Namespace `json:"namespaces"`
}

// Namespace is one namespace's part of the nodes' caches. The figures are those of NodeCache, added up.
type Namespace struct {
	Name          string `json:"name"`
	Nodes         int    `json:"nodes"`
	StoredBytes   int64  `json:"storedBytes"`
	PodBytes      int64  `json:"podBytes"`
	PrefetchBytes int64  `json:"prefetchBytes"`
	PageBytes     int64  `json:"pageBytes"`
	// VolumesOverQuota and VolumesWithoutRoom wait with QuotaExceeded and with NoSpace.
	VolumesOverQuota   int32 `json:"volumesOverQuota"`
	VolumesWithoutRoom int32 `json:"volumesWithoutRoom"`
	// Fullest is the node on which it holds the largest part of its quota. It is nil if it has no quota.
	Fullest *Quota `json:"fullest,omitempty"`
}

// Quota is a namespace's use of its quota on one node.
type Quota struct {
	Node       string `json:"node"`
	HeldBytes  int64  `json:"heldBytes"`
	QuotaBytes int64  `json:"quotaBytes"`
}

func (q *Quota) share() float64 { return float64(q.HeldBytes) / float64(max(q.QuotaBytes, 1)) }

func (n *Namespace) add(node string, usage v1alpha1.NamespaceUsage) {
	n.Nodes++
	n.StoredBytes += usage.StoredBytes
	n.PodBytes += usage.PodBytes
	n.PrefetchBytes += usage.PrefetchBytes
	n.PageBytes += usage.PageBytes
	n.VolumesOverQuota += usage.VolumesOverQuota
	n.VolumesWithoutRoom += usage.VolumesWithoutRoom
	if usage.QuotaBytes == nil {
		return
	}
	if here := (&Quota{node, usage.HeldBytes(), *usage.QuotaBytes}); n.Fullest == nil || here.share() > n.Fullest.share() {
		n.Fullest = here
	}
}

// RunNamespaces reports on each namespace, the largest first: on one node, or on all if node is empty.
func RunNamespaces(ctx context.Context, s *session.Session, node string) error {
	var caches v1alpha1.NodeCacheList
	if err := s.Client.List(ctx, &caches); err != nil {
		return session.NeedsClusterRights("top", err)
	}
	caches.Items = slices.DeleteFunc(caches.Items, func(cache v1alpha1.NodeCache) bool { return node != "" && cache.Name != node })
	if len(caches.Items) == 0 {
		return errNoAgent
	}
	byName := map[string]Namespace{}
	for _, cache := range caches.Items {
		for _, usage := range cache.Status.Namespaces {
			sum := byName[usage.Name]
			sum.Name = usage.Name
			sum.add(cache.Name, usage)
			byName[usage.Name] = sum
		}
	}
	report := NamespaceReport{slices.AppendSeq([]Namespace{}, maps.Values(byName))}
	slices.SortFunc(report.Namespaces, func(a, b Namespace) int {
		return cmp.Or(cmp.Compare(b.StoredBytes, a.StoredBytes), cmp.Compare(a.Name, b.Name))
	})
	return s.Print(report, report.write)
}

func (r NamespaceReport) write(out io.Writer) {
	session.Row(out, "NAMESPACE", "NODES", "STORED", "PODS", "PREFETCHES", "PAGES", "WAITING", "QUOTA")
	for _, n := range r.Namespaces {
		quota := "none"
		if q := n.Fullest; q != nil {
			quota = fmt.Sprintf("%s of %s on %s", session.Bytes(q.HeldBytes), session.Bytes(q.QuotaBytes), q.Node)
		}
		session.Row(out, n.Name, n.Nodes, session.Bytes(n.StoredBytes), session.Bytes(n.PodBytes), session.Bytes(n.PrefetchBytes),
			session.Bytes(n.PageBytes), n.VolumesOverQuota+n.VolumesWithoutRoom, quota)
	}
}
