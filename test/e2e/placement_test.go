//go:build e2e

package e2e

import (
	"errors"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/test/sandbox"
)

// TestPlacement needs the cluster to itself, as other tests' pods would make nodes busy.
func TestPlacement(t *testing.T) {
	const tasks = 8
	w := newWorld(t)
	added := []string{w.AddNode(t), w.AddNode(t)}
	for _, node := range added {
		drivers := &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: node}}
		w.WaitFor(t, drivers, "to know the driver", func() error {
			if !job.HasDriver(drivers) {
				return errors.New("it does not")
			}
			return nil
		})
	}
	warm := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: added[0]}}
	warmUp := func(name string) {
		uri := w.origin.Put(name, noise(1, mib))
		w.jobCache(name, files(uri))
		w.run("warms-"+name, name, "true", sandbox.At(warm.Name))
		w.waitRefs(warm.Name, uri, 0)
	}
	runJob := func(name, jobCache string, options ...sandbox.Option) []corev1.Pod {
		job := sandbox.Job(w.ns, name, tasks, "test -s /jobcache/"+jobCache, append(options, sandbox.Use(jobCache))...)
		w.Create(t, job)
		pods := w.WaitComplete(t, job)
		require.Len(t, pods, tasks)
		return pods
	}
	assertElsewhereAtOnce := func(pods []corev1.Pod) {
		for _, pod := range pods {
			assert.NotEqual(t, warm.Name, pod.Spec.NodeName)
		}
		var refusals corev1.EventList
		require.NoError(t, w.Client.List(t.Context(), &refusals, client.InNamespace(w.ns), client.MatchingFields{"reason": "FailedScheduling"}))
		assert.Empty(t, refusals.Items)
	}
	landings := func(where string) (sum float64) {
		for _, controller := range w.Controllers(t) {
			sum += w.Metrics(t, &controller).Sum("jobcache_placement_landings_total", `landed="`+where+`"`)
		}
		return sum
	}

	step(t, "every pod lands on the one warm node", func() {
		warmUp("model")
		before := landings("preferred")
		pods := runJob("warm", "model")
		for _, pod := range pods {
			assert.Equal(t, warm.Name, pod.Spec.NodeName)
		}
		assert.Contains(t, w.WaitEvent(t, &pods[0], v1alpha1.ReasonPreferredNodes).Message, warm.Name+" holds 1.0 MiB")
		assert.InDelta(t, before+tasks, landings("preferred"), 0)
	})

	step(t, "with that node full, they start elsewhere", func() {
		w.WaitFor(t, warm, "to be read", func() error { return nil })
		takes := func(percent int64) sandbox.Option {
			share := resource.NewQuantity(warm.Status.Allocatable.Memory().Value()/100*percent, resource.BinarySI)
			return func(pod *corev1.PodTemplateSpec) {
				pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceMemory: *share}
			}
		}
		filler := w.StartPod(t, sandbox.Pod(w.ns, "filler", sandbox.Idle, sandbox.At(warm.Name), takes(81)))
		pods := runJob("full", "model", takes(20))
		assertElsewhereAtOnce(pods)
		assert.Contains(t, preferredBy(&pods[0]), warm.Name)
		w.Delete(t, filler)
	})

	step(t, "with that node cordoned, they start elsewhere", func() {
		warmUp("lookup")
		w.Kubectl(t, "cordon", warm.Name)
		assertElsewhereAtOnce(runJob("cordoned", "lookup"))
		w.Kubectl(t, "uncordon", warm.Name)
		w.WaitFor(t, warm, "to lose its taint", func() error {
			if len(warm.Spec.Taints) > 0 {
				return errors.New("it has not")
			}
			return nil
		})
	})

	step(t, "two runs of an Indexed Job put each section on the same pair, and the second finds its pages there", func() {
		w.jobCache("table", onDemand(files(w.origin.Put("table", noise(2, tasks*mib)))))
		read := func(pod *corev1.PodTemplateSpec) {
			pod.Spec.Containers[0].Command[2] = "dd if=/jobcache/table of=/dev/null bs=4K count=1 skip=$((JOB_COMPLETION_INDEX * 256))"
		}
		pairs := map[int][]string{}
		for _, run := range []string{"first", "second"} {
			w.origin.ResetCounts()
			for _, pod := range runJob(run, "table", read, sandbox.Annotation(v1alpha1.AnnotationSplitOf, "table"),
				sandbox.Annotation(v1alpha1.AnnotationSplitSize, "1Mi"), sandbox.Annotation(v1alpha1.AnnotationSectionSize, "2Mi")) {
				index, err := strconv.Atoi(pod.Annotations[batchv1.JobCompletionIndexAnnotation])
				require.NoError(t, err)
				section := index / 2
				if pairs[section] == nil {
					pairs[section] = preferredBy(&pod)
				}
				assert.Len(t, pairs[section], 2)
				assert.Equal(t, pairs[section], preferredBy(&pod), pod.Name)
				assert.Contains(t, pairs[section], pod.Spec.NodeName, pod.Name)
			}
			assert.EqualValues(t, map[string]int{"first": tasks}[run], w.origin.Sent("table").Bytes/mib, "pages fetched in the %s run", run)
		}
	})
}

func preferredBy(pod *corev1.Pod) []string {
	return strings.Split(pod.Annotations[v1alpha1.AnnotationPreferredNodes], ",")
}
