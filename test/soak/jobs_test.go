//go:build soak

package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

const (
	jobsAtOnce = 6
	// readsPerPod is how often a Job's pod reads all of its items.
	readsPerPod = 2
	// Labels of the pods, with the names of their job and their run.
	nameLabel, runLabel = "soak", "soak-run"
)

// script reads every byte of every item $READS times, and tells the judge each time.
const script = `trap 'exit 1' TERM; set -o pipefail; cd /jobcache
for read in $(seq "$READS"); do
	[ "$read" = 1 ] || sleep "$PAUSE"
	report="pod=$POD&revision=$(awk -F '"' '$2 == "revision" { print $4 }' .jobcache.json)"
	for item in *; do
		digest=$(find "$item" -type f | sort | xargs md5sum | md5sum) || digest=` + unreadable + `
		report="$report&$item=${digest%% *}"
	done
	until timeout 5 wget -q -O /dev/null --post-data "$report&run=$RUN" "$JUDGE"; do sleep 1; done
done`

// job is a Job or a Deployment.
type job struct {
	client.Object
	cache   *cache
	created time.Time
	// cancelAt is when its user deletes it, if ever.
	cancelAt time.Time

	// The rest changes with its steps, and is not for the judge.
	run               *run
	steps             []step
	stepBegan         time.Time
	reportsBeforeStep int
	suspended         bool
	addedReplicas     int
}

func (j *job) String() string {
	return fmt.Sprintf("%s/%s, created at %s over %s", j.GetNamespace(), j.GetName(), j.created.Format(time.TimeOnly), j.cache.Name)
}

func (j *job) isService() bool {
	_, is := j.Object.(*appsv1.Deployment)
	return is
}

// replicas is how many pods a service should have.
func (j *job) replicas() int {
	return int(*j.Object.(*appsv1.Deployment).Spec.Replicas) + j.addedReplicas
}

// submit starts one more job, if there is room.
func (s *soak) submit(ctx context.Context, random *rand.Rand) {
	if len(s.jobs) == jobsAtOnce {
		return
	}
	if len(s.plans) == 0 {
		s.plans = shuffledPlans(random)
	}
	s.counts["jobs"]++
	j := s.newJob(fmt.Sprint("job-", s.counts["jobs"]), s.plans[0], random)
	s.plans = s.plans[1:]
	j.run = s.judge.expect(j, j.GetName())
	s.jobs = append(s.jobs, j)
	if err := s.Client.Create(ctx, j.Object); err != nil {
		s.t.Fatal(err)
	}
}

func (s *soak) newJob(name string, p plan, random *rand.Rand) *job {
	c := s.caches[random.IntN(len(s.caches))]
	cancelled, pods := random.IntN(4) == 0 && p.steps == nil, 1+random.Int32N(3)
	atOnce, reads := 1+random.Int32N(pods), readsPerPod
	if p.service {
		pods, reads = min(pods, 2), 1000
	} else if p.steps != nil { // a pod must come after them
		pods, atOnce = max(pods, 2), 1
	}
	options := []sandbox.Option{
		sandbox.Use(c.Name), sandbox.Label(nameLabel, name), sandbox.Label(runLabel, name), sandbox.Restricted(1000),
		sandbox.Env("JUDGE", s.judge.url), sandbox.Env("READS", fmt.Sprint(reads)), sandbox.Env("PAUSE", fmt.Sprint(1+random.IntN(4))),
		envFromField("POD", "metadata.name"), envFromField("RUN", "metadata.labels['"+runLabel+"']"),
		func(pod *corev1.PodTemplateSpec) { pod.Spec.Containers[0].WorkingDir = "/tmp" },
	}
	switch way := random.IntN(4); {
	case way == 0:
		options = append(options, sandbox.At(s.nodes[random.IntN(len(s.nodes))]))
	case way == 1 && !p.service:
		options = append(options, sandbox.Annotation(v1alpha1.AnnotationSplitOf, c.items[0].Name),
			sandbox.Annotation(v1alpha1.AnnotationSplitSize, "1Mi"), sandbox.Annotation(v1alpha1.AnnotationSectionSize, "1Mi"))
	}
	namespace := c.Namespace
	if c.sharedWith != "" && random.IntN(2) == 0 {
		namespace, options = c.sharedWith, append(options, sandbox.Annotation(v1alpha1.AnnotationNamespace, c.Namespace))
		s.counts["jobs of a shared JobCache"]++
	}
	batch := sandbox.Job(namespace, name, pods, script, options...)
	// Later pods meet later versions, and a pod that restarts in place is mounted again.
	batch.Spec.Parallelism, batch.Spec.BackoffLimit = &atOnce, new(int32(100))
	batch.Spec.Template.Spec.RestartPolicy = []corev1.RestartPolicy{corev1.RestartPolicyNever, corev1.RestartPolicyOnFailure}[random.IntN(2)]

	j := &job{Object: batch, cache: c, created: time.Now(), steps: p.steps}
	if cancelled {
		j.cancelAt = j.created.Add(time.Duration(random.Int64N(int64(3 * time.Second))))
	}
	if p.service {
		batch.Spec.Template.Spec.RestartPolicy = corev1.RestartPolicyAlways
		j.Object = &appsv1.Deployment{ObjectMeta: batch.ObjectMeta, Spec: appsv1.DeploymentSpec{
			Replicas: &pods, Selector: &metav1.LabelSelector{MatchLabels: map[string]string{nameLabel: name}}, Template: batch.Spec.Template,
			// Old pods do not wait for new ones, which may need their room in the cache.
			Strategy: appsv1.DeploymentStrategy{RollingUpdate: &appsv1.RollingUpdateDeployment{MaxUnavailable: new(intstr.FromString("100%"))}},
		}}
	}
	return j
}

func envFromField(name, path string) sandbox.Option {
	return func(pod *corev1.PodTemplateSpec) {
		source := &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: path}}
		pod.Spec.Containers[0].Env = append(pod.Spec.Containers[0].Env, corev1.EnvVar{Name: name, ValueFrom: source})
	}
}

// tend takes each job's next steps, and deletes those that have ended.
func (s *soak) tend(ctx context.Context) {
	s.watchSpace(ctx)
	s.watchQuotas(ctx)
	s.jobs = slices.DeleteFunc(s.jobs, func(j *job) bool {
		s.deleteAbandoned(ctx, j)
		s.advance(ctx, j)
		outcome := s.outcome(ctx, j)
		if outcome == "" || s.Client.Delete(ctx, j.Object, client.PropagationPolicy(metav1.DeletePropagationBackground)) != nil {
			return false
		}
		s.counts[outcome]++
		return true
	})
}

// deleteAbandoned deletes the pods that kubelet will never start, with or without jobcache: those with
// restartPolicy Never whose node lost power after it had created their container, and so had mounted their volumes.
func (s *soak) deleteAbandoned(ctx context.Context, j *job) {
	if !s.judge.excused(j, mayKillPods) {
		return
	}
	noSandbox := func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReadyToStartContainers && c.Status == corev1.ConditionFalse
	}
	created := func(c corev1.ContainerStatus) bool { return c.ContainerID != "" && c.State.Waiting != nil }
	pods, _ := s.podsOf(ctx, j) // none while the API server is down
	for _, pod := range pods {
		if pod.Spec.RestartPolicy == corev1.RestartPolicyNever && pod.Status.Phase == corev1.PodPending && pod.DeletionTimestamp == nil &&
			slices.ContainsFunc(pod.Status.Conditions, noSandbox) && slices.ContainsFunc(pod.Status.ContainerStatuses, created) &&
			s.Client.Delete(ctx, &pod) == nil {
			s.counts["pods that kubelet abandoned"]++
		}
	}
}

func (s *soak) podsOf(ctx context.Context, j *job) ([]corev1.Pod, error) {
	var pods corev1.PodList
	err := s.Client.List(ctx, &pods, client.InNamespace(j.GetNamespace()), client.MatchingLabels{nameLabel: j.GetName()})
	return pods.Items, err
}

func finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// outcome is empty for a job that goes on.
func (s *soak) outcome(ctx context.Context, j *job) string {
	var batch batchv1.Job
	switch {
	case !j.cancelAt.IsZero() && time.Now().After(j.cancelAt):
		return "jobs cancelled"
	case j.isService() && len(j.steps) == 0:
		return "services ended"
	case !j.isService() && s.Client.Get(ctx, client.ObjectKeyFromObject(j), &batch) != nil:
		return ""
	case batch.Status.CompletionTime != nil:
		if got, want := s.judge.reportsOf(j.run), int(*batch.Spec.Completions)*readsPerPod; got < want {
			s.t.Errorf("%s completed with %d reports of %d", j, got, want)
		}
		if batch.Status.Failed > 0 && !s.judge.excused(j, mayKillPods) {
			s.t.Errorf("%d pods of %s failed", batch.Status.Failed, j)
		}
		return "jobs completed"
	case s.toldSourceChanged(ctx, j):
		if !slices.ContainsFunc(j.cache.items, func(it *item) bool { return len(j.run.versions(it)) > 1 }) {
			s.t.Errorf("%s waits with SourceChanged, though none of its items has", j)
		}
		return "jobs whose bytes were gone"
	}
	return ""
}

// toldSourceChanged reports whether a job has seen its bytes, and a later pod of it cannot get them. Before that, a job must move on by itself.
func (s *soak) toldSourceChanged(ctx context.Context, j *job) bool {
	// A node may have settled the pin just before it failed, with no report.
	if s.judge.reportsOf(j.run) == 0 && !s.judge.excused(j, mayKillPods) {
		return false
	}
	pods, _ := s.podsOf(ctx, j) // none while the API server is down
	return slices.ContainsFunc(pods, func(pod corev1.Pod) bool {
		var events corev1.EventList
		about := client.MatchingFields{"involvedObject.uid": string(pod.UID), "reason": "FailedMount"}
		return pod.Labels[runLabel] == j.run.name && pod.Status.Phase != corev1.PodSucceeded &&
			s.Client.List(ctx, &events, client.InNamespace(pod.Namespace), about) == nil &&
			slices.ContainsFunc(events.Items, func(event corev1.Event) bool { return strings.Contains(event.Message, "SourceChanged") })
	})
}
