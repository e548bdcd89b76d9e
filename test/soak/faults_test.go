//go:build soak

package soak

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

const (
	faultsAtOnce                = 2
	shortestFault, longestFault = 2 * time.Second, 10 * time.Second
	// aftermath is how long a fault's excuses outlast it: a restart, or a connection that has yet to time out.
	aftermath = 10 * time.Second
)

// target is what a fault may strike. No two faults at once share any part of theirs.
type target struct {
	node  string
	cache *cache
	// item is served over plain HTTP, and anyItem from any source.
	item, anyItem *item
}

// fault is one way for things to go wrong. begin returns what mends it, if anything must.
type fault struct {
	name    string
	lethal  bool
	excuses excuse
	begin   func(*soak, target) (mend func())
}

type activeFault struct {
	fault
	target
	until time.Time
	mend  func()
}

var faults = []fault{
	{"agent killed", true, 0, func(s *soak, at target) func() { return s.kill("agent", at.node) }},
	{"keeper killed", true, mayFailReads, func(s *soak, at target) func() { return s.kill("keeper", at.node) }},
	{"controller killed", true, mayFailReads, func(s *soak, _ target) func() {
		controllers := s.Controllers(s.t)
		if len(controllers) == 0 {
			return nil
		}
		return s.kill("controller", controllers[s.counts["controller killed"]%len(controllers)].Spec.NodeName)
	}},
	{"kubelet killed", false, mayKillPods, func(s *soak, at target) func() {
		s.RestartKubelet(s.t, at.node)
		return nil
	}},
	{"API server killed", true, mayFailReads, func(s *soak, _ target) func() {
		s.StopAPIServer(s.t)
		s.StartAPIServer(s.t)
		return nil
	}},
	{"power lost", true, mayFailReads | mayKillPods, func(s *soak, at target) func() {
		s.StopNode(s.t, at.node)
		return func() { s.StartNode(s.t, at.node) }
	}},
	{"link lost", false, mayFailReads, func(s *soak, at target) func() {
		s.SetLink(s.t, at.node, false)
		return func() { s.SetLink(s.t, at.node, true) }
	}},
	{"disk filled", false, 0, func(s *soak, at target) func() { return s.fillDisk(at.node) }},
	{"bytes damaged", false, 0, func(s *soak, _ target) func() {
		s.damager.wantEachKind()
		return nil
	}},
	{"node purged", false, 0, func(s *soak, at target) func() {
		require.NoError(s.t, s.Client.DeleteAllOf(s.t.Context(), &v1alpha1.CacheEntry{}, client.MatchingFields{"spec.nodeName": at.node}))
		return nil
	}},
	{"JobCache deleted", false, 0, func(s *soak, at target) func() {
		s.Delete(s.t, at.cache.object())
		return func() { s.apply(at.cache) }
	}},
	{"source stalled", false, 0, func(_ *soak, at target) func() { return at.item.server.Hold(at.item.Name, mib).Release }},
	{"source down", false, 0, func(s *soak, at target) func() {
		at.item.server.Down()
		return func() { require.NoError(s.t, at.item.server.Up()) }
	}},
	{"source vanished", false, 0, func(s *soak, at target) func() {
		at.item.announce("")
		at.item.server.Delete(at.item.Name)
		return func() { s.change(at.item) }
	}},
	{"source changed", false, 0, func(s *soak, at target) func() {
		s.change(at.anyItem)
		return nil
	}},
}

func shuffledFaults(random *rand.Rand, withLethal bool) []fault {
	deck := slices.DeleteFunc(slices.Clone(faults), func(f fault) bool { return f.lethal && !withLethal })
	random.Shuffle(len(deck), func(a, b int) { deck[a], deck[b] = deck[b], deck[a] })
	return deck
}

func pick[T any](random *rand.Rand, from []T, unfit func(T) bool) T {
	fit := slices.DeleteFunc(slices.Clone(from), unfit)
	return fit[random.IntN(len(fit))]
}

// inject begins a fault, unless enough are under way.
func (s *soak) inject(f fault, random *rand.Rand) bool {
	if len(s.faults) == faultsAtOnce {
		return false
	}
	var other target
	if len(s.faults) > 0 {
		other = s.faults[0].target
	}
	at := target{
		node:    pick(random, s.nodes, func(node string) bool { return node == other.node }),
		cache:   pick(random, s.caches, func(c *cache) bool { return c == other.cache }),
		item:    pick(random, s.sources.items, func(it *item) bool { return it == other.item || it.server == nil }),
		anyItem: pick(random, s.sources.items, func(it *item) bool { return it == other.item }),
	}
	length := shortestFault + time.Duration(random.Int64N(int64(longestFault-shortestFault)))
	s.t.Logf("%s %s (%s, %s, %s, %s)", time.Now().Format(time.TimeOnly), f.name, at.node, at.cache.Name, at.item.Name, at.anyItem.Name)
	s.counts[f.name]++
	s.judge.excuse(f.excuses, time.Now().Add(longestFault+aftermath))
	mend := f.begin(s, at)
	s.faults = append(s.faults, activeFault{f, at, time.Now().Add(length), mend})
	return true
}

// mend ends the faults that are due by a time.
func (s *soak) mend(by time.Time) {
	s.faults = slices.DeleteFunc(s.faults, func(f activeFault) bool {
		if f.until.After(by) {
			return false
		}
		if f.mend != nil {
			f.mend()
		}
		s.judge.excuse(f.excuses, time.Now().Add(aftermath))
		return true
	})
}

// kill sends SIGKILL to a component on a node, if it runs there. The mend spares it kubelet's back-off, which would grow to minutes.
func (s *soak) kill(component, node string) (mend func()) {
	found, _ := s.TryOnNode(node, `pgrep --oldest --full "^/usr/bin/jobcache $1"`, component)
	pid, err := strconv.Atoi(strings.TrimSpace(found))
	if err != nil {
		s.counts[component+" was down already"]++
		return nil
	}
	_, _ = s.TryOnNode(node, `kill -KILL "$1"`, strconv.Itoa(pid)) // It may have just ended.
	return func() {
		sandbox.Eventually(s.t, "the "+component+" to be replaced", func(ctx context.Context) error {
			var pods corev1.PodList
			err := s.Client.List(ctx, &pods, client.InNamespace(sandbox.Release), client.MatchingFields{"spec.nodeName": node},
				client.MatchingLabels{"app.kubernetes.io/component": component})
			for _, pod := range pods.Items {
				if err == nil && slices.ContainsFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.State.Running == nil }) {
					err = client.IgnoreNotFound(s.Client.Delete(ctx, &pod))
				}
			}
			return err
		})
	}
}

// fillDisk has another program take all of a cache's filesystem, and whatever the agent frees in the next second.
func (s *soak) fillDisk(node string) (mend func()) {
	s.space.filledUntil[node] = time.Now().Add(time.Hour) // until it is mended
	s.OnNode(s.t, node, `for try in 1 2 3; do cat /dev/zero >>"$1/other" || sleep 0.4; done 2>/dev/null`, disk)
	return func() {
		s.OnNode(s.t, node, `rm "$1/other"`, disk)
		s.space.filledUntil[node] = time.Now()
	}
}
