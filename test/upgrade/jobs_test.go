//go:build upgrade

package upgrade

import (
	"context"
	"fmt"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

const (
	// nameLabel marks the pods of one of the test's jobs.
	nameLabel = "upgrade"
	// endOfContents follows what a pod has read.
	endOfContents = "end\n"

	// Patterns of the items that a pod leaves unread.
	everyItem = "none"
	eagerOnly = onDemandPrefix + "*"
)

var labelledJob = sandbox.Label(v1alpha1.LabelJob, "nightly")

// printContents is a script that prints each file's digest, and leaves them in $contents.
func printContents(except string) string {
	return `cd /jobcache; contents=$(find * -path '` + except + `' -prune -o -type f -print | sort | xargs md5sum)
		echo "$contents"; echo ` + endOfContents
}

// reader starts a pod that reads all of its files again and again until it finds /tmp/stop, and fails if one differs.
// With O_DIRECT, each read of an on-demand file reaches the agent.
func (c *cluster) reader(node string, cache *jobCache) *corev1.Pod {
	pod := sandbox.Pod(c.ns, "reader-"+node, printContents(everyItem)+`
		trap 'exit 1' TERM
		until [ "$last" ]; do
			[ ! -e /tmp/stop ] || last=yes
			echo "$contents" | md5sum -c -s
			echo "$contents" | grep `+onDemandPrefix+` | while read -r digest file; do
				[ "$(dd "if=$file" iflag=direct bs=256K status=none | md5sum)" = "$digest  -" ]
			done
			sleep 0.3
		done`, sandbox.Use(cache.object.Name), sandbox.At(node))
	c.Create(c.t, pod)
	return pod
}

func (c *cluster) runNewJob(name string, cache *jobCache, node string) []*corev1.Pod {
	pod := sandbox.Pod(c.ns, name, printContents(everyItem), sandbox.Use(cache.object.Name), sandbox.At(node))
	c.Create(c.t, pod)
	return []*corev1.Pod{pod}
}

// pinnedJob is a job that starts under the release with one pod, and gets another after the upgrade.
type pinnedJob struct {
	name          string
	start, addPod func()
	// pause, if set, takes its pod away before the upgrade.
	pause func()
}

func (j pinnedJob) podsAfterUpgrade() int {
	if j.pause != nil {
		return 1
	}
	return 2
}

// pinnedJobs returns a job of each shape, all on n1. The release did not know the launchers' labels.
func (c *cluster) pinnedJobs(cache *jobCache) []pinnedJob {
	b := builder{c, cache}
	jobSet := func(uid string) sandbox.Option { return sandbox.Label("jobset.sigs.k8s.io/jobset-uid", uid) }
	spark := func(id string) sandbox.Option { return sandbox.Label("spark-app-selector", id) }
	notebook := sandbox.Pod(c.ns, "notebook", sandbox.Idle)
	driver := b.pod("spark", spark("application-1"))
	c.Create(c.t, notebook)

	return []pinnedJob{
		b.job("job"),
		b.suspendedJob("suspended"),
		b.deployment("deployment"),
		b.statefulSet("statefulset"),
		b.twoPods("labelled", labelledJob),
		b.job("jobset", jobSet("uid-1")),
		b.suspendedJob("jobset-suspended", jobSet("uid-2")),
		{
			name:  "jobset-workers",
			start: b.job("jobset-workers", jobSet("uid-3")).start,
			addPod: func() {
				c.Create(c.t, sandbox.Job(c.ns, "workers", 1, idleScript, b.options("jobset-workers", jobSet("uid-3"))...))
			},
		},
		b.statefulSet("lws", sandbox.Label("leaderworkerset.sigs.k8s.io/name", "lws"),
			sandbox.Label("leaderworkerset.sigs.k8s.io/template-revision-hash", "1")),
		{
			name:   "spark",
			start:  func() { c.Create(c.t, driver) },
			addPod: func() { c.Create(c.t, b.pod("spark", spark("application-1"), ownedBy(driver))) },
		},
		b.twoPods("spark-client", spark("application-2"), ownedBy(notebook)),
	}
}

func ownedBy(owner *corev1.Pod) sandbox.Option {
	return func(pod *corev1.PodTemplateSpec) {
		pod.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(owner, corev1.SchemeGroupVersion.WithKind("Pod"))}
	}
}

var idleScript = printContents(everyItem) + sandbox.Idle

// builder makes jobs whose pods print a JobCache's contents, and stay.
type builder struct {
	*cluster
	cache *jobCache
}

func (b builder) options(name string, more ...sandbox.Option) []sandbox.Option {
	return append(more, sandbox.Use(b.cache.object.Name), sandbox.At("n1"), sandbox.Label(nameLabel, name))
}

func (b builder) pod(name string, options ...sandbox.Option) *corev1.Pod {
	pod := sandbox.Pod(b.ns, "", idleScript, b.options(name, options...)...)
	pod.GenerateName = name + "-"
	return pod
}

func (b builder) twoPods(name string, options ...sandbox.Option) pinnedJob {
	create := func() { b.Create(b.t, b.pod(name, options...)) }
	return pinnedJob{name: name, start: create, addPod: create}
}

// controlled is a job that gets its later pod by a patch of its spec.
func (b builder) controlled(object client.Object, addPod string) pinnedJob {
	return pinnedJob{name: object.GetName(), start: func() { b.Create(b.t, object) }, addPod: b.patchSpec(object, addPod)}
}

func (b builder) patchSpec(object client.Object, spec string) func() {
	return func() {
		require.NoError(b.t, b.Client.Patch(b.t.Context(), object, client.RawPatch(types.MergePatchType, []byte(`{"spec": `+spec+`}`))))
	}
}

func (b builder) job(name string, options ...sandbox.Option) pinnedJob {
	job := sandbox.Job(b.ns, name, 2, idleScript, b.options(name, options...)...)
	job.Spec.Parallelism = new(int32(1))
	return b.controlled(job, `{"parallelism": 2}`)
}

func (b builder) suspendedJob(name string, options ...sandbox.Option) pinnedJob {
	job := sandbox.Job(b.ns, name, 1, idleScript, b.options(name, options...)...)
	// A deleted pod would otherwise end with 0, and complete the Job.
	job.Spec.Template.Spec.Containers[0].Command[2] = printContents(everyItem) + "trap 'exit 1' TERM; sleep 2147483647 & wait"
	job.Spec.BackoffLimit = new(int32(3))
	suspended := b.controlled(job, `{"suspend": false}`)
	suspended.pause = b.patchSpec(job, `{"suspend": true}`)
	return suspended
}

func (b builder) deployment(name string) pinnedJob {
	set := sandbox.DaemonSet(b.ns, name, idleScript, b.options(name)...)
	spec := appsv1.DeploymentSpec{Selector: set.Spec.Selector, Template: set.Spec.Template}
	return b.controlled(&appsv1.Deployment{ObjectMeta: set.ObjectMeta, Spec: spec}, `{"replicas": 2}`)
}

func (b builder) statefulSet(name string, options ...sandbox.Option) pinnedJob {
	set := sandbox.DaemonSet(b.ns, name, idleScript, b.options(name, options...)...)
	spec := appsv1.StatefulSetSpec{Selector: set.Spec.Selector, Template: set.Spec.Template}
	return b.controlled(&appsv1.StatefulSet{ObjectMeta: set.ObjectMeta, Spec: spec}, `{"replicas": 2}`)
}

// waitPods waits until a job has exactly count pods.
func (c *cluster) waitPods(name string, count int) (pods []*corev1.Pod) {
	c.t.Helper()
	sandbox.Eventually(c.t, fmt.Sprintf("%s to have %d pods", name, count), func(ctx context.Context) error {
		var list corev1.PodList
		if err := c.Client.List(ctx, &list, client.InNamespace(c.ns), client.MatchingLabels{nameLabel: name}); err != nil {
			return err
		}
		if len(list.Items) != count {
			return fmt.Errorf("it has %d", len(list.Items))
		}
		for i := range list.Items {
			pods = append(pods, &list.Items[i])
		}
		return nil
	})
	return pods
}

func (c *cluster) expectContents(pods []*corev1.Pod, want string) {
	c.t.Helper()
	for _, pod := range pods {
		got := strings.TrimSuffix(c.WaitLog(c.t, pod, endOfContents), endOfContents)
		assert.Equal(c.t, want, got, "the files of pod %s", pod.Name)
	}
}
