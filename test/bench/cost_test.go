//go:build bench

package bench

import (
	"fmt"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// cost is what one fetch took, in seconds: until its files were flushed, to read them once, and of CPU.
type cost struct {
	fetch, read, cpu float64
	note             string
}

// way is a side that reports a cost.
type way struct {
	name string
	run  func() cost
}

// compareCosts is compare for ways to fetch so many GiB.
func compareCosts(title string, gib float64, ways ...way) {
	costs := make([][]cost, len(ways))
	for range rounds {
		for i, way := range ways {
			costs[i] = append(costs[i], way.run())
		}
	}
	sorted := func(i int, of func(cost) float64) (values []float64) {
		for _, c := range costs[i] {
			values = append(values, of(c))
		}
		return slices.Sorted(slices.Values(values))
	}
	fetch := func(c cost) float64 { return c.fetch }
	fmt.Printf("\n%s (median of %d, least to most)\n", title, rounds)
	for i, way := range ways {
		times := sorted(i, fetch)
		fmt.Printf("  %-34s %6.2f s  (%.2f to %.2f)  %5.2fx  with the first read %6.2f s  %5.2f CPU-s/GiB  %s\n",
			way.name, times[rounds/2], times[0], times[rounds-1], times[rounds/2]/sorted(0, fetch)[rounds/2],
			sorted(i, func(c cost) float64 { return c.fetch + c.read })[rounds/2],
			sorted(i, func(c cost) float64 { return c.cpu })[rounds/2]/gib, costs[i][rounds-1].note)
	}
}

// readAll prints the seconds that it takes to read all files below $1.
const readAll = `read_all() {
	read began _ </proc/uptime; find -L "$1" -type f -exec cat {} + >/dev/null; read ended _ </proc/uptime
	awk "BEGIN { print $ended - $began }"
}
`

// agentMetrics returns the sum of all agents' metrics.
func (r *rig) agentMetrics() sandbox.Metrics {
	sum := sandbox.Metrics{}
	for _, node := range r.Nodes(r.b) {
		for name, value := range r.Metrics(r.b, r.Agent(r.b, node)) {
			sum[name] += value
		}
	}
	return sum
}

// fetchOn has a pod on a cold node read a JobCache once. The CPU is that of all agents. The caller deletes the pod.
func (r *rig) fetchOn(node, jobCache string) (cost, *corev1.Pod) {
	r.OnNode(r.b, node, "sync -f /var/lib")
	before := r.agentMetrics()
	pod := sandbox.Pod(r.ns, r.name(), readAll+"read_all /jobcache/data", sandbox.Use(jobCache), sandbox.At(node))
	read := r.number(r.RunPod(r.b, pod))
	after := r.agentMetrics()
	grown := func(name string) float64 { return after[name] - before[name] }
	c := cost{fetch: grown(`jobcache_publish_duration_seconds_sum{cache="miss"}`), read: read, cpu: grown("process_cpu_seconds_total")}
	require.Positive(r.b, c.fetch, "the node was not cold")
	for _, name := range stage.Reported {
		if seconds := grown(fmt.Sprintf(`jobcache_fill_stage_seconds_total{stage="%s"}`, name)); seconds >= 0.05 {
			c.note += fmt.Sprintf("%s %.1f s  ", name, seconds)
		}
	}
	return c, pod
}

func (r *rig) fromOrigin(name string, spec v1alpha1.JobCacheSpec) way {
	jobCache := r.jobCache(spec)
	return way{name, func() cost {
		c, pod := r.fetchOn(node, jobCache)
		r.Delete(r.b, pod)
		r.empty()
		return c
	}}
}

// tool is rig.peer for a way.
func (r *rig) tool(name, script string, args ...string) way {
	return way{name, func() cost {
		printed := strings.Fields(r.OnNode(r.b, node, readAll+`mkdir `+scratch+`; trap 'rm -rf `+scratch+`' EXIT; cd `+scratch+`; sync -f .
			exec 3>&2; TIMEFORMAT='%R %U %S'
			{ time { `+script+` >&3 2>&3; sync -f .; }; } 2>&1
			read_all .`, args...))
		require.Len(r.b, printed, 4)
		return cost{fetch: r.number(printed[0]), cpu: r.number(printed[1]) + r.number(printed[2]), read: r.number(printed[3])}
	}}
}
