//go:build soak

// Package soak runs jobs over every feature while the cluster and the sources fail, and then looks for leaks. See docs/testing.md.
package soak

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

const (
	tick = 500 * time.Millisecond
	// patience is how long jobs get to end once all is mended. kubelet may rest 2 minutes after a failed mount, and wait 2 more for its pod.
	patience = 6 * time.Minute

	// The caches' settings.
	capacity  = 64 * mib
	quota     = 40 * mib
	retention = 15 * time.Second

	disk  = "/mnt/soak"
	store = disk + "/cache/store-v1"
)

// soak is one run. One goroutine drives it, and only the judge hears from others.
type soak struct {
	*sandbox.Cluster
	t         *testing.T
	nodes     []string
	installed time.Time

	sources *sources
	caches  []*cache
	// limited has the namespaces that have a quota.
	limited map[string]bool
	judge   *judge
	space   *spaceWatch
	damager *damager
	jobs    []*job
	// plans are those that the next jobs get.
	plans  []plan
	faults []activeFault
	// counts is what happened, for the summary.
	counts map[string]int
}

func TestSoak(t *testing.T) {
	c := sandbox.Connect(t, v1alpha1.AddToScheme)
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("SOAK_SEED"), "1"), 10, 64)
	require.NoError(t, err, "SOAK_SEED")
	length, err := time.ParseDuration(cmp.Or(os.Getenv("SOAK_TIME"), "20m"))
	require.NoError(t, err, "SOAK_TIME")
	t.Logf("SOAK_SEED=%d SOAK_TIME=%s", seed, length)
	// Each has its own stream, so that a seed gives the same sequences however they interleave.
	stream := func(n uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, n)) }

	s := &soak{Cluster: c, t: t, counts: map[string]int{}, limited: map[string]bool{}}
	s.install()
	s.sources = startSources(t, c, stream(1))
	s.damager = startDamager(t, c, s.nodes, stream(5))
	s.judge, s.space = startJudge(t, c, s.damager.excuses), newSpaceWatch(s.nodes)
	s.createCaches(stream(2))
	fresh := s.usage()

	s.churn(length, stream(3), stream(4))
	sandbox.EventuallyWithin(t, patience, "every job to end", func(ctx context.Context) error {
		time.Sleep(tick)
		if s.tend(ctx); len(s.jobs) > 0 {
			return fmt.Errorf("%d are stuck, such as %s, with %d steps left", len(s.jobs), s.jobs[0], len(s.jobs[0].steps))
		}
		return nil
	})
	t.Logf("%v; %s", s.counts, s.judge.summary())
	s.damager.requireAllEnded()
	require.Positive(t, s.counts["jobs completed"])
	require.Positive(t, s.counts["pins deleted"])
	s.requireNoLeak(fresh)
}

// install gives three nodes a cache that the items overflow, on a filesystem that can be filled.
func (s *soak) install() {
	for s.nodes = s.Nodes(s.t); len(s.nodes) < 3; {
		s.nodes = append(s.nodes, s.AddNode(s.t))
	}
	for _, node := range s.nodes {
		s.OnNode(s.t, node, `mkdir "$1/cache"`, s.AddDisk(s.t, node, "soak", "192M"))
	}
	// New pods, so that their goroutines are this run's.
	fresh := sandbox.Values{"podAnnotations": sandbox.Values{"soak": time.Now().String()}}
	s.Install(s.t, sandbox.Values{"agent": fresh, "controller": fresh, "cache": sandbox.Values{
		"minFree": "8Mi", "retention": retention.String(), "scrubInterval": scrubInterval.String(),
		"disks": []sandbox.Values{{"path": disk + "/cache", "capacity": fmt.Sprint(capacity/mib, "Mi")}},
	}})
	s.installed = time.Now()
}

// churn starts jobs and faults until the time is up and each kind of job and of fault has had its turn, and then mends all.
// Damage has had its turn when each kind of it has been found.
func (s *soak) churn(length time.Duration, forJobs, forFaults *rand.Rand) {
	started := time.Now()
	var deck []fault
	s.plans = shuffledPlans(forJobs)
	kindsOfJob := len(s.plans)
	s.damager.wantEachKind() // It takes the longest, so it does not wait for its turn in the deck.
	for dealt := 0; !s.t.Failed(); time.Sleep(tick) {
		damageDone := len(s.damager.neverFound()) == 0 || time.Since(started) > length+patience
		jobsDone := s.counts["jobs"] >= kindsOfJob && s.counts["jobs of a shared JobCache"] > 0
		if time.Since(started) >= length && damageDone && dealt >= len(faults) && jobsDone {
			break
		}
		ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
		s.tend(ctx)
		s.submit(ctx, forJobs)
		cancel()
		s.mend(time.Now())
		if len(deck) == 0 {
			// A process that is killed takes its leaks along, so none is in the last quarter.
			deck = shuffledFaults(forFaults, dealt == 0 || time.Since(started) < length*3/4)
		}
		if s.inject(deck[0], forFaults) {
			deck, dealt = deck[1:], dealt+1
		}
	}
	s.damager.stop()
	s.mend(time.Now().Add(longestFault))
}
