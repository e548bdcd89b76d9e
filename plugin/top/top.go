// Package top shows each node's cache: how full it is, and how many bytes it has saved, and which namespaces hold it.
package top

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/plugin/agents"
	"github.com/jobcache/jobcache/plugin/session"
)

var errNoAgent = errors.New("no agent runs there; `kubectl jobcache doctor` says why")

// Report is what -o prints.
type Report struct {
	Nodes []Node `json:"nodes"`
	Total Usage  `json:"total"`
}

// Node is one agent's cache.
type Node struct {
	Name string `json:"name"`
	// Error is why the agent's metrics could not be read.
	Error string `json:"error,omitempty"`
	Disks []Disk `json:"disks,omitempty"`
	Usage
}

// Disk is one of the chart's cache.disks on a node.
type Disk struct {
	Path    string `json:"path"`
	Healthy bool   `json:"healthy"`
	Space
}

// Space is the size of a cache.
type Space struct {
	UsedBytes      int64 `json:"usedBytes"`
	AvailableBytes int64 `json:"availableBytes"`
	Entries        int   `json:"entries"`
}

// Usage is Space, plus the bytes read since the agents started.
type Usage struct {
	Space
	HitBytes    int64   `json:"hitBytes"`
	MissedBytes int64   `json:"missedBytes"`
	HitRatio    float64 `json:"hitRatio"`
	OriginBytes int64   `json:"originBytes"`
	PeerBytes   int64   `json:"peerBytes"`
	// SavedBytes is the bytes that pods asked for, minus those fetched from the sources.
	SavedBytes int64 `json:"savedBytes"`
}

func (s *Space) add(more Space) {
	s.UsedBytes += more.UsedBytes
	s.AvailableBytes += more.AvailableBytes
	s.Entries += more.Entries
}

func (u *Usage) count(m agents.Metrics) {
	fetched := m.By("read_external_bytes_total", "from")
	u.HitBytes += m.Sum("read_cache_bytes_total")
	u.MissedBytes += m.Sum("requested_external_bytes_total")
	u.OriginBytes += fetched["origin"]
	u.PeerBytes += fetched["peer"]
	asked := u.HitBytes + u.MissedBytes
	u.HitRatio = float64(u.HitBytes) / float64(max(asked, 1))
	u.SavedBytes = max(asked-u.OriginBytes, 0)
}

// Run reports on one node, or on all if node is empty.
func Run(ctx context.Context, s *session.Session, scrape agents.Scraper, node string) error {
	pods, err := agents.Pods(ctx, s.Client, "agent")
	if err != nil {
		return session.NeedsClusterRights("top", err)
	}
	var entries v1alpha1.CacheEntryList
	var onNode []client.ListOption
	if node != "" {
		onNode = append(onNode, client.MatchingFields{"spec.nodeName": node})
	}
	if err := s.Client.List(ctx, &entries, onNode...); err != nil {
		return session.NeedsClusterRights("top", err)
	}
	type place struct{ node, disk string }
	counts := map[place]int{}
	for _, entry := range entries.Items {
		counts[place{entry.Spec.NodeName, entry.Status.Disk}]++
	}
	pods = slices.DeleteFunc(pods, func(pod corev1.Pod) bool {
		return pod.Spec.NodeName == "" || node != "" && pod.Spec.NodeName != node
	})
	if len(pods) == 0 {
		return errNoAgent
	}

	var report Report
	for _, m := range scrape.All(ctx, s.Config, pods) {
		n := Node{Name: m.Pod.Spec.NodeName}
		if apierrors.IsForbidden(m.Err) {
			return session.NeedsClusterRights("top", m.Err)
		} else if m.Err != nil {
			n.Error = m.Err.Error()
		}
		used := m.By("space_used_bytes", "disk")
		available := m.By("space_available_bytes", "disk")
		healthy := m.By("disk_healthy", "disk")
		for _, path := range slices.Sorted(maps.Keys(used)) {
			space := Space{UsedBytes: used[path], AvailableBytes: available[path], Entries: counts[place{n.Name, path}]}
			n.Disks = append(n.Disks, Disk{Path: path, Healthy: healthy[path] == 1, Space: space})
			n.add(space)
		}
		n.count(m)
		report.Total.add(n.Space)
		report.Total.count(m)
		report.Nodes = append(report.Nodes, n)
	}
	slices.SortFunc(report.Nodes, func(a, b Node) int { return cmp.Compare(a.Name, b.Name) })
	return s.Print(report, report.write)
}

func (r Report) write(out io.Writer) {
	session.Row(out, "NODE", "DISK", "USED", "AVAILABLE", "ENTRIES", "HIT RATIO", "SAVED", "FROM ORIGIN", "FROM PEERS")
	for _, n := range r.Nodes {
		if len(n.Disks) != 1 {
			n.row(out, n.Name, "all", n.Error == "")
		}
		for _, disk := range n.Disks {
			if !disk.Healthy {
				disk.Path += " (unavailable)"
			}
			if len(n.Disks) == 1 {
				n.row(out, n.Name, disk.Path, true)
			} else {
				session.Row(out, n.Name, disk.Path, session.Bytes(disk.UsedBytes), session.Bytes(disk.AvailableBytes),
					disk.Entries, "-", "-", "-", "-")
			}
		}
	}
	r.Total.row(out, "TOTAL", "all", true)
	for _, n := range r.Nodes {
		if n.Error != "" {
			session.Row(out, fmt.Sprintf("%s is not counted: %s", n.Name, n.Error))
		}
	}
}

func (u Usage) row(out io.Writer, node, disk string, known bool) {
	if !known {
		session.Row(out, node, "?", "?", "?", "?", "?", "?", "?", "?")
		return
	}
	session.Row(out, node, disk, session.Bytes(u.UsedBytes), session.Bytes(u.AvailableBytes), u.Entries,
		fmt.Sprintf("%.0f%%", 100*u.HitRatio), session.Bytes(u.SavedBytes),
		session.Bytes(u.OriginBytes), session.Bytes(u.PeerBytes))
}
