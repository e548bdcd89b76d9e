//go:build soak

package soak

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const (
	// roundingError is the most by which a warning's rounded figures can be off together.
	roundingError = 2 * mib
	// releaseDelay is how long a node may count the items of a pod that has gone, or a full disk that has been emptied.
	releaseDelay = 20 * time.Second
)

var noSpaceFigures = regexp.MustCompile(strings.ReplaceAll(
	`no room for SIZE in this node's cache \(\S+ has SIZE in use of a capacity of SIZE, and its filesystem SIZE free with a minFree of SIZE\)`,
	"SIZE", `([\d.]+ \w*B)`))

// spaceWatch looks for a NoSpace warning on a pod for which there was room.
type spaceWatch struct {
	// lastSeen has, for each node, when each run last had a pod there.
	lastSeen map[string]map[*run]time.Time
	// filledUntil has when another program last gave up each node's disk.
	filledUntil map[string]time.Time
	judged      map[string]bool
}

func newSpaceWatch(nodes []string) *spaceWatch {
	w := &spaceWatch{lastSeen: map[string]map[*run]time.Time{}, filledUntil: map[string]time.Time{}, judged: map[string]bool{}}
	for _, node := range nodes {
		w.lastSeen[node] = map[*run]time.Time{}
	}
	return w
}

// watchSpace notes where the pods are, and judges the warnings that are new. It does nothing while the API server is down.
func (s *soak) watchSpace(ctx context.Context) {
	var events corev1.EventList
	var pods corev1.PodList
	if s.Client.List(ctx, &events, client.MatchingFields{"reason": "FailedMount"}) != nil ||
		s.Client.List(ctx, &pods, client.HasLabels{runLabel}) != nil {
		return
	}
	for _, pod := range pods.Items {
		if r := s.judge.run(pod.Labels[runLabel]); r != nil && pod.Spec.NodeName != "" {
			s.space.lastSeen[pod.Spec.NodeName][r] = time.Now()
		}
	}
	for _, event := range events.Items {
		id := fmt.Sprint(event.UID, event.Count)
		if !s.space.judged[id] && strings.Contains(event.Message, "QuotaExceeded") {
			s.space.judged[id] = true
			s.counts["QuotaExceeded warnings"]++
			if !s.limited[event.Namespace] && event.LastTimestamp.After(s.installed) {
				s.t.Errorf("pod %s has no quota, and was told: %s", event.InvolvedObject.Name, event.Message)
			}
		}
		if s.space.judged[id] || event.LastTimestamp.Time.Before(s.installed) || !strings.Contains(event.Message, "NoSpace") {
			continue
		}
		s.space.judged[id] = true
		s.counts["NoSpace warnings"]++
		if proof := s.space.proofOfRoom(event.Source.Host, event.LastTimestamp.Time, event.Message); proof != "" {
			s.t.Errorf("pod %s was told NoSpace on %s at %s, though %s: %s",
				event.InvolvedObject.Name, event.Source.Host, event.LastTimestamp.Format(time.TimeOnly), proof, event.Message)
		}
	}
}

// proofOfRoom is empty if a warning may have been true.
func (w *spaceWatch) proofOfRoom(node string, at time.Time, message string) string {
	if figuresShowRoom(message) {
		return "its own figures show room"
	}
	since := at.Add(-releaseDelay)
	if w.filledUntil[node].After(since) {
		return ""
	}
	var wanted int
	for r, seen := range w.lastSeen[node] {
		if seen.After(since) {
			for _, it := range r.cache.items {
				wanted += it.mostRoom()
			}
		}
	}
	if wanted > capacity {
		return ""
	}
	return fmt.Sprintf("all jobs there need at most %s together", humanize.IBytes(uint64(wanted)))
}

func figuresShowRoom(message string) bool {
	found := noSpaceFigures.FindStringSubmatch(message)
	if found == nil {
		return false
	}
	var sizes []int64
	for _, text := range found[1:] {
		size, _ := humanize.ParseBytes(text) // the pattern admits only sizes
		sizes = append(sizes, int64(size))
	}
	need, used, limit, free, minFree := sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
	return need+roundingError <= min(limit-used, free-minFree)
}

// mostRoom is more than an item can take on a node, with its records, and an archive's packed copy.
func (it *item) mostRoom() int {
	var size int
	for _, data := range it.files {
		size += len(data) + 8<<10
	}
	if it.archive {
		size *= 2
	}
	return size + 2*mib
}

func TestFalseNoSpaceIsTold(t *testing.T) {
	const format = "NoSpace: no room for 13 MiB in this node's cache (/mnt/soak/cache has %s in use of a capacity of 64 MiB, " +
		"and its filesystem %s free with a minFree of 8.0 MiB): wait"
	now, w := time.Now(), newSpaceWatch([]string{"n1"})
	addRun := func(seen time.Time) {
		items := []*item{{files: map[string][]byte{"": make([]byte, 40*mib)}}}
		w.lastSeen["n1"][&run{job: &job{cache: &cache{items: items}}}] = seen
	}
	proof := func(used, free string) string { return w.proofOfRoom("n1", now, fmt.Sprintf(format, used, free)) }

	addRun(now)
	addRun(now.Add(-time.Minute))
	assert.Contains(t, proof("60 MiB", "90 MiB"), "at most 42 MiB", "the room of a job that has gone is still counted")
	addRun(now)
	assert.Empty(t, proof("60 MiB", "90 MiB"))
	assert.Empty(t, proof("0 B", "9.5 MiB"))
	assert.Contains(t, proof("40 MiB", "90 MiB"), "its own figures")
}
