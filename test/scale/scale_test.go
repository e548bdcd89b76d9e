//go:build bench

// Package scale measures placement with a real API server and scheduler, and simulated nodes. See docs/placement.md.
package scale

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

const (
	podsPerJob = 50
	// One job in splitEvery is placed by sections, and the others by bytes.
	splitEvery = 5
	lonePods   = 31
	// unlabelled is the strategy of a pod that does not use jobcache.
	unlabelled v1alpha1.PlacementStrategy = ""
)

func BenchmarkScale(b *testing.B) {
	sizes := settings(b, "SCALE_NODES", "100,1000", warmEvery)
	require.IsIncreasing(b, sizes, "SCALE_NODES")
	podsPerNode := settings(b, "SCALE_PODS_PER_NODE", "5", 1)[0]
	entriesPerNode := settings(b, "SCALE_ENTRIES_PER_NODE", "20", filesPerDataset)[0]
	schedulerQPS := settings(b, "SCALE_SCHEDULER_QPS", "50", 1)[0]

	started := time.Now()
	step := func(what string) { fmt.Printf("%6.0f s  %s\n", time.Since(started).Seconds(), what) }
	k := startCluster(b, entriesPerNode*warmEvery/filesPerDataset, schedulerQPS).startKubelets(b)
	results := &table{cells: map[string][]string{}}
	for _, nodes := range sizes {
		step(fmt.Sprintf("growing to %d nodes", nodes))
		require.NoError(b, k.api.DeleteAllOf(b.Context(), &corev1.Pod{}, client.InNamespace(namespace), client.GracePeriodSeconds(0)))
		k.growTo(b, nodes)
		running := k.startController(b)
		k.awaitWarm(b)
		k.awaitWebhook(b)

		jobs := max(1, nodes*podsPerNode/podsPerJob)
		results.add("Nodes", "%d", nodes)
		results.add("CacheEntries", "%d", nodes*entriesPerNode)
		results.add("Pods in the burst", "%d", jobs*podsPerJob)
		results.add("kube-scheduler's limit, requests/s", "%d", schedulerQPS)
		step("lone pods")
		k.measureLonePods(b, results)
		step("a burst of unlabelled pods")
		plain := rate(k.run(b, k.jobs(jobs, unlabelled)...))
		step("a fifth of a burst with NoPreference")
		unsteered := k.run(b, k.jobs(max(1, jobs/5), v1alpha1.NoPreference)...)
		step("a burst with SoftAffinity")
		before := running.usage(b)
		steered := k.run(b, k.jobs(jobs, v1alpha1.SoftAffinity)...)
		time.Sleep(2 * time.Second) // for the last events and coalesced statuses
		after := running.usage(b)
		running.stop(b)

		results.add("Landed on a preferred node", "%.1f%%", percent(steered, onPreferredNode))
		results.add("Landed on a node with the data, of the pods with no split", "%.1f%%", percent(slices.DeleteFunc(slices.Clone(steered), hasSplit), onWarmNode))
		results.add("The same with NoPreference", "%.1f%%", percent(unsteered, onWarmNode))
		results.add("Burst: unlabelled pods bound/s", "%.1f", plain)
		results.add("Burst: labelled pods bound/s", "%.1f", rate(steered))
		results.add("Burst: ratio", "%.2f", rate(steered)/plain)
		results.add("Burst: median time at the gate, ms", "%.0f", quantile(steered, 0.5, gateTime))
		results.add("Burst: longest time at the gate, ms", "%.0f", quantile(steered, 1, gateTime))
		addCosts(results, before, after, jobs)
	}
	step("done")
	require.NoError(b, results.print())
}

// settings reads a comma list of numbers from the environment.
func settings(b *testing.B, variable, byDefault string, multipleOf int) (numbers []int) {
	for text := range strings.SplitSeq(cmp.Or(os.Getenv(variable), byDefault), ",") {
		number, err := strconv.Atoi(strings.TrimSpace(text))
		if err != nil || number <= 0 || number%multipleOf != 0 {
			b.Fatalf("%s: %q is no positive multiple of %d", variable, text, multipleOf)
		}
		numbers = append(numbers, number)
	}
	return numbers
}

func (k *kubelets) awaitWebhook(b *testing.B) {
	require.EventuallyWithT(b, func(t *assert.CollectT) {
		require.NoError(t, k.api.Create(b.Context(), newPod("probe", 0, v1alpha1.SoftAffinity), client.DryRunAll))
	}, patience, time.Second)
}

// measureLonePods runs one pod at a time, each a new job.
func (k *kubelets) measureLonePods(b *testing.B, results *table) {
	var plain, steered []*life
	for i := range lonePods {
		plain = append(plain, k.run(b, newPod(fmt.Sprintf("plain-%d-%d", k.nodes, i), 0, unlabelled))...)
		steered = append(steered, k.run(b, newPod(fmt.Sprintf("lone-%d-%d", k.nodes, i), i%len(k.datasets), v1alpha1.SoftAffinity))...)
	}
	untilBound := func(l *life) time.Duration { return l.bound.Sub(l.asked) }
	results.add("Lone pod: median time at the gate, ms", "%.0f", quantile(steered, 0.5, gateTime))
	results.add("Lone pod: median from create to bound, unlabelled, ms", "%.0f", quantile(plain, 0.5, untilBound))
	results.add("Lone pod: the same, labelled, ms", "%.0f", quantile(steered, 0.5, untilBound))
}

const datasetLabel = "dataset"

func newPod(name string, dataset int, strategy v1alpha1.PlacementStrategy) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: map[string]string{datasetLabel: strconv.Itoa(dataset)}},
		Spec: corev1.PodSpec{RestartPolicy: corev1.RestartPolicyNever, Containers: []corev1.Container{{
			Name: "task", Image: "registry.example/team/task:1", Command: []string{"python", "task.py"},
			Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("1"), corev1.ResourceMemory: resource.MustParse("2Gi")}},
		}}},
	}
	if strategy != unlabelled {
		pod.Labels[v1alpha1.LabelUse] = jobCacheName(dataset, strategy)
	}
	return pod
}

// jobs returns the pods of that many Indexed Jobs, each with a dataset of its own while they last.
func (k *kubelets) jobs(count int, strategy v1alpha1.PlacementStrategy) (pods []*corev1.Pod) {
	for job := range count {
		name := strings.ToLower(fmt.Sprintf("job%s-%d-%d", strategy, k.nodes, job))
		for index := range podsPerJob {
			pod := newPod(fmt.Sprint(name, "-", index), job%len(k.datasets), strategy)
			pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "batch/v1", Kind: "Job", Name: name, UID: types.UID(name), Controller: new(true)}}
			pod.Annotations = map[string]string{batchv1.JobCompletionIndexAnnotation: strconv.Itoa(index)}
			if strategy == v1alpha1.SoftAffinity && job%splitEvery == splitEvery-1 {
				pod.Annotations[v1alpha1.AnnotationSplitOf], pod.Annotations[v1alpha1.AnnotationSplitSize] = "part-0", "128Mi"
			}
			pods = append(pods, pod)
		}
	}
	return pods
}

func gateTime(l *life) time.Duration { return l.ungated.Sub(l.stored) }

func hasSplit(l *life) bool { return l.pod.Annotations[v1alpha1.AnnotationSplitOf] != "" }

func onPreferredNode(l *life) bool {
	return slices.Contains(strings.Split(l.pod.Annotations[v1alpha1.AnnotationPreferredNodes], ","), l.pod.Spec.NodeName)
}

func onWarmNode(l *life) bool {
	node, _ := strconv.Atoi(strings.TrimPrefix(l.pod.Spec.NodeName, "node-"))
	dataset, _ := strconv.Atoi(l.pod.Labels[datasetLabel])
	return node%warmEvery == dataset%warmEvery
}

func percent(lives []*life, counts func(*life) bool) (share float64) {
	for _, l := range lives {
		if counts(l) {
			share += 100 / float64(len(lives))
		}
	}
	return share
}

// quantile is in milliseconds.
func quantile(lives []*life, q float64, of func(*life) time.Duration) float64 {
	sorted := slices.SortedFunc(slices.Values(lives), func(a, b *life) int { return cmp.Compare(of(a), of(b)) })
	return of(sorted[int(q*float64(len(sorted)-1))]).Seconds() * 1000
}

// rate is the pods bound each second, from the first create call to the last binding.
func rate(lives []*life) float64 {
	last := slices.MaxFunc(lives, func(a, b *life) int { return a.bound.Compare(b.bound) })
	return float64(len(lives)) / last.bound.Sub(lives[0].asked).Seconds()
}

func addCosts(results *table, before, after usage, jobs int) {
	pods := float64(jobs * podsPerJob)
	results.add("Controller: peak resident memory, MiB", "%d", after.PeakMemory>>20)
	results.add("Controller: CPU per pod, ms", "%.2f", (after.CPU-before.CPU).Seconds()*1000/pods)
	left := maps.Clone(after.Writes)
	take := func(resource string) float64 {
		delete(left, resource)
		return float64(after.Writes[resource] - before.Writes[resource])
	}
	for _, resource := range []string{"pods", "pods/status", "events"} {
		results.add("API writes per pod: "+resource, "%.2f", take(resource)/pods)
	}
	for _, resource := range []string{"configmaps", "jobcaches/status"} {
		results.add("API writes per job: "+resource, "%.2f", take(resource)/float64(jobs))
	}
	var others float64
	for resource := range left {
		others += take(resource)
	}
	results.add("Other API writes in the burst, such as token reviews and the lease", "%.0f", others)
}

// table has a column for each size of cluster.
type table struct {
	rows  []string
	cells map[string][]string
}

func (t *table) add(row, format string, value any) {
	if t.cells[row] == nil {
		t.rows = append(t.rows, row)
	}
	t.cells[row] = append(t.cells[row], fmt.Sprintf(format, value))
}

func (t *table) print() error {
	out := tabwriter.NewWriter(os.Stdout, 0, 0, 1, ' ', 0)
	for i, row := range t.rows {
		fmt.Fprintf(out, "| %s\t| %s\t|\n", row, strings.Join(t.cells[row], "\t| "))
		if i == 0 {
			fmt.Fprintln(out, strings.Repeat("| ---\t", 1+len(t.cells[row]))+"|")
		}
	}
	return out.Flush()
}
