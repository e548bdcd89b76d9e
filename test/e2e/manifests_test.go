//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
	"sigs.k8s.io/yaml"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// dryApply returns all that `kubectl apply` prints of a manifest, which it does not store.
func (w *world) dryApply(manifest string) (string, error) {
	command := exec.CommandContext(w.t.Context(), "kubectl", "apply", "--namespace", w.ns, "--dry-run=server", "--filename", "-")
	command.Stdin = strings.NewReader(manifest)
	printed, err := command.CombinedOutput()
	return string(printed), err
}

func (w *world) manifest(apiVersion, kind string, object client.Object) string {
	encoded, err := yaml.Marshal(object)
	require.NoError(w.t, err)
	return fmt.Sprintf("apiVersion: %s\nkind: %s\n%s", apiVersion, kind, encoded)
}

func TestMistakesAreToldAtApply(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	for items, refusal := range map[string]string{
		`[{uri: "htp://me:hunter2@example.org/f?sig=hunter2"}]`:                `files\[0\].*"f".*"htp" is not supported`,
		`[{uri: "https://example.org/a/f"}, {uri: "https://example.org/b/f"}]`: `files\[1\].*"f" is also that of files\[0\]`,
	} {
		printed, err := w.dryApply("{apiVersion: jobcache.dev/v1alpha1, kind: JobCache, metadata: {name: bad}, spec: {files: " + items + "}}")
		assert.Error(t, err)
		assert.Regexp(t, refusal, printed)
		assert.NotContains(t, printed, "hunter2")
	}

	w.jobCache("table", files(w.origin.Put("table", []byte("rows"))))
	misplaced := sandbox.Job(w.ns, "misplaced", 1, "true")
	misplaced.Labels = map[string]string{v1alpha1.LabelUse: "table"}
	annotated := sandbox.Pod(w.ns, "annotated", "true", sandbox.Annotation(v1alpha1.LabelUse, "table"))
	misspelt := w.pod("misspelt", "table", "true", sandbox.Annotation("jobcache.dev/container", sandbox.Container))
	for manifest, warning := range map[string]string{
		w.manifest("batch/v1", "Job", misplaced): `Warning: .*jobcache.dev/use.* spec.template.metadata.labels`,
		w.manifest("v1", "Pod", annotated):       `Warning: .*jobcache.dev/use.* metadata.labels`,
		w.manifest("v1", "Pod", misspelt):        `Warning: .*jobcache.dev/container .*jobcache.dev/containers`,
	} {
		printed, err := w.dryApply(manifest)
		assert.NoError(t, err, printed)
		assert.Regexp(t, warning, printed)
	}

	running := w.StartPod(t, sandbox.Pod(w.ns, "running", sandbox.Idle))
	printed, err := exec.CommandContext(t.Context(), "kubectl", "label", "--namespace", w.ns, "pod", running.Name, "jobcache.dev/use=table").CombinedOutput()
	assert.NoError(t, err)
	assert.Regexp(t, "Warning: .*create the pod again", string(printed))
}

func TestAVolumeThatAPodNamesItselfIsMadeReadOnly(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t)
	pod := sandbox.Pod(w.ns, "own", "true", sandbox.CSIVolume("table", "/cache"))
	pod.Spec.Volumes[0].CSI.ReadOnly = nil
	require.NoError(t, w.Client.Create(t.Context(), pod, client.DryRunAll))
	assert.Equal(t, new(true), pod.Spec.Volumes[0].CSI.ReadOnly)
	assert.Empty(t, pod.Spec.Containers[0].Env)
}

func TestPodsThatComeBeforeTheirJobCache(t *testing.T) {
	t.Parallel()
	const script = `echo "$JOBCACHE_FILES"; cat "$JOBCACHE_DIR/table"`

	t.Run("in a Helm chart", func(t *testing.T) {
		t.Parallel()
		w, chart := newWorld(t), t.TempDir()
		pod := w.pod("bare", "table", script)
		jc := &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Name: "table"}, Spec: files(w.origin.Put("table", []byte("rows")))}
		require.NoError(t, os.Mkdir(filepath.Join(chart, "templates"), 0o700))
		for name, text := range map[string]string{
			"Chart.yaml":              "{apiVersion: v2, name: app, version: 1.0.0}",
			"templates/pod.yaml":      w.manifest("v1", "Pod", pod),
			"templates/jobcache.yaml": w.manifest(v1alpha1.GroupVersion.String(), "JobCache", jc),
		} {
			require.NoError(t, os.WriteFile(filepath.Join(chart, name), []byte(text), 0o600))
		}
		w.Helm(t, "install", "app", chart, "--namespace", w.ns)
		assert.Equal(t, "/jobcache/table\nrows", w.output(pod))
	})

	t.Run("they start or end if their mounts are wrong", func(t *testing.T) {
		t.Parallel()
		w := newWorld(t)
		fits := w.waiting(`there is no JobCache "table"`, "fits", "table", script)
		misfit := w.waiting(`there is no JobCache "moved"`, "misfit", "moved", "true")
		job := sandbox.Job(w.ns, "job", 1, script, sandbox.Use("moved"))
		w.Create(t, job)
		w.WaitEvent(t, job, `there is no JobCache "moved"`)

		spec := files(w.origin.Put("table", []byte("rows")))
		w.jobCache("table", spec)
		spec.MountPath = "/data"
		w.jobCache("moved", spec)
		assert.Equal(t, "/jobcache/table\nrows", w.output(fits))
		w.WaitPhase(t, misfit, corev1.PodFailed)
		assert.Equal(t, "LayoutChanged", misfit.Status.Reason)
		w.WaitEvent(t, misfit, "LayoutChanged")
		assert.Equal(t, "/data/table\nrows", w.Logs(t, &w.WaitComplete(t, job)[0]), "a Job spends no retry")
	})

	t.Run("in a restore", func(t *testing.T) {
		t.Parallel()
		w, target := newWorld(t), newWorld(t)
		spec := demandingSpec(w.origin.Put("table", []byte("rows")))
		w.jobCache("table", spec)
		const excludes = "backup.velero.io/backup-volumes-excludes"
		saved := w.pod("pod", "table", script+`; cat table; echo " $CLASSPATH"`, inJob("run"), sandbox.Annotation(excludes, "scratch"),
			sandbox.Volume("scratch", "/work", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}),
			func(pod *corev1.PodTemplateSpec) { pod.Spec.Containers[0].WorkingDir = "/work" })
		want := w.RunPod(t, saved)
		assert.Equal(t, "/data/table\nrowsrows .:/data/table\n", want)
		assert.Equal(t, "scratch,"+saved.Spec.Volumes[1].Name, saved.Annotations[excludes])

		// Velero keeps a pod's labels, annotations and spec, less its node.
		restored := &corev1.Pod{Spec: saved.Spec, ObjectMeta: metav1.ObjectMeta{
			Namespace: target.ns, Name: saved.Name, Labels: saved.Labels, Annotations: saved.Annotations,
		}}
		restored.Spec.NodeName = ""
		target.Create(t, restored)
		target.WaitEvent(t, restored, `there is no JobCache "table"`)
		target.jobCache("table", spec)
		assert.Equal(t, want, target.output(restored))
	})
}

// demandingSpec is a spec that needs all that a pod cannot gain later: a mount path, links and a class path.
func demandingSpec(uri string) v1alpha1.JobCacheSpec {
	spec := oneFile(v1alpha1.Item{URI: uri, Classpath: true})
	spec.MountPath, spec.WorkingDirLinks = "/data", true
	return spec
}

// podMutator is somebody else's webhook.
type podMutator func(*corev1.Pod)

func (mutate podMutator) Default(_ context.Context, pod *corev1.Pod) error {
	if pod.Name == "probe" {
		return errors.New("the other webhook is up")
	}
	mutate(pod)
	return nil
}

// mutatePods installs a webhook for the namespace. The API server calls webhooks in the order of their names.
func (w *world) mutatePods(name string, reinvocation admissionv1.ReinvocationPolicyType, mutate podMutator) {
	server, ca := startTLS(w.t, admission.WithDefaulter[*corev1.Pod](w.Client.Scheme(), mutate))
	config := &admissionv1.MutatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: name + "-" + w.ns},
		Webhooks: []admissionv1.MutatingWebhook{{
			Name: "other.example.org", ClientConfig: admissionv1.WebhookClientConfig{URL: &server.URL, CABundle: ca},
			Rules: []admissionv1.RuleWithOperations{{
				Operations: []admissionv1.OperationType{admissionv1.Create},
				Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods"}},
			}},
			NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: w.ns}},
			SideEffects:       new(admissionv1.SideEffectClassNone), ReinvocationPolicy: &reinvocation,
			AdmissionReviewVersions: []string{"v1"},
		}},
	}
	w.Create(w.t, config)
	w.t.Cleanup(func() { w.Delete(w.t, config) })
	sandbox.Eventually(w.t, "the other webhook", func(ctx context.Context) error {
		err := w.Client.Create(ctx, sandbox.Pod(w.ns, "probe", "true"), client.DryRunAll)
		if err == nil || !strings.Contains(err.Error(), "the other webhook is up") {
			return errors.Join(errors.New("it did not answer"), err)
		}
		return nil
	})
}

func TestAnotherWebhookChangesThePodAfterOurs(t *testing.T) {
	t.Parallel()
	addLabel := func(pod *corev1.Pod) { metav1.SetMetaDataLabel(&pod.ObjectMeta, v1alpha1.LabelUse, "table") }
	addContainer := func(pod *corev1.Pod) {
		added := sandbox.Pod("", "", "cat /jobcache/table").Spec.Containers[0]
		added.Name = fmt.Sprint("added-", len(pod.Spec.Containers))
		pod.Spec.Containers = slices.Insert(pod.Spec.Containers, 0, added)
	}
	for name, c := range map[string]struct {
		webhook      string
		reinvocation admissionv1.ReinvocationPolicyType
		mutate       podMutator
		labelled     bool
		refusal      string
	}{
		"a label":        {"policy", admissionv1.NeverReinvocationPolicy, addLabel, false, ""},
		"a container":    {"policy", admissionv1.NeverReinvocationPolicy, addContainer, true, ""},
		"a last label":   {"zzz", admissionv1.NeverReinvocationPolicy, addLabel, false, `would start without the items of JobCache "table"`},
		"last container": {"policy", admissionv1.IfNeededReinvocationPolicy, addContainer, true, `container "added-2" would start without`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t)
			w.jobCache("table", files(w.origin.Put("table", []byte("rows"))))
			w.mutatePods(c.webhook, c.reinvocation, c.mutate)
			pod := sandbox.Pod(w.ns, "pod", "cat /jobcache/table")
			if c.labelled {
				addLabel(pod)
			}
			if c.refusal != "" {
				assert.ErrorContains(t, w.Client.Create(t.Context(), pod), c.refusal)
				return
			}
			assert.Equal(t, "rows", w.RunPod(t, pod))
		})
	}
}
