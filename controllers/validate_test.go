package controllers_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/chart"
	"github.com/jobcache/jobcache/test/envtest"
)

// The chart's validation applies only to namespaces with this label, so that other tests can store invalid JobCaches.
const validationLabel = "test/validation"

const badJobCache = `{apiVersion: jobcache.dev/v1alpha1, kind: JobCache, metadata: {name: bad}, spec: {files: [{uri: "htp://host/f"}]}}`

var validation struct {
	once  sync.Once
	chart chart.Objects
}

// installValidation creates the chart's validating webhooks for the namespaces whose label is name.
// The replicas give the one named jobcache its CA bundle.
func (tn *tenant) installValidation(name, server string, edit func(*admissionv1.ValidatingWebhook)) {
	config := &admissionv1.ValidatingWebhookConfiguration{}
	validation.chart.Get(tn, "ValidatingWebhookConfiguration/jobcache", config)
	config.Name = name
	for i := range config.Webhooks {
		webhook := &config.Webhooks[i]
		webhook.ClientConfig = admissionv1.WebhookClientConfig{URL: new(server + *webhook.ClientConfig.Service.Path)}
		webhook.NamespaceSelector = &metav1.LabelSelector{MatchLabels: map[string]string{validationLabel: name}}
		edit(webhook)
	}
	require.NoError(tn, cluster.api.Create(tn.Context(), config))
}

func (tn *tenant) chooseValidation(name string) {
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: tn.namespace}}
	tn.edit(namespace, func() { namespace.Labels[validationLabel] = name })
}

// validate turns the chart's validation on for the tenant.
func (tn *tenant) validate() {
	validation.once.Do(func() {
		validation.chart = chart.Render(tn)
		// A busy machine must not make them fail open.
		tn.installValidation("jobcache", cluster.replicas[0], func(webhook *admissionv1.ValidatingWebhook) {
			webhook.TimeoutSeconds = new(int32(30))
		})
	})
	if validation.chart == nil {
		tn.Skip("the chart could not be rendered")
	}
	tn.chooseValidation("jobcache")
	eventually(tn.T, func(c *assert.CollectT) {
		_, err := tn.apply(badJobCache)
		require.ErrorContains(c, err, "denied the request")
	})
}

type warningList []string

func (w *warningList) HandleWarningHeaderWithContext(_ context.Context, _ int, _, text string) {
	*w = append(*w, text)
}

// warned calls do with a client, and returns the warnings that it got, one to a line.
func (tn *tenant) warned(do func(client.Client) error) (string, error) {
	config, warnings := envtest.Config(tn), warningList{}
	config.WarningHandlerWithContext = &warnings
	c, err := client.New(config, client.Options{Scheme: cluster.api.Scheme(), Mapper: cluster.api.RESTMapper()})
	require.NoError(tn, err)
	err = do(c)
	return strings.Join(warnings, "\n"), err
}

// apply creates a manifest in a dry run.
func (tn *tenant) apply(manifest string) (warnings string, err error) {
	object := &unstructured.Unstructured{}
	require.NoError(tn, yaml.Unmarshal([]byte(manifest), object), manifest)
	object.SetNamespace(tn.namespace)
	return tn.warned(func(c client.Client) error { return c.Create(tn.Context(), object, client.DryRunAll) })
}

func TestAJobCacheThatCannotWorkIsRefused(t *testing.T) {
	tn := newTenant(t)
	tn.validate()
	served := tn.serve("f", "one")
	for spec, refusal := range map[string]string{
		`files: [{uri: "` + served + `"}]`:                                       "",
		`baseURI: "s3://bucket/", files: [{uri: dir/, include: ["*.json"]}]`:     "",
		`files: [{uri: "hdfs:///f", secretRef: {name: later}}]`:                  "",
		`files: [{uri: "hdfs://nameservice/f"}, {uri: "hf://owner/repo"}]`:       "",
		`archives: [{uri: "oci://host/repo:v1"}, {uri: "webhdfs://host/a.zip"}]`: "",

		`files: [{uri: "htp://me:hunter2@host/f?sig=hunter2"}]`:         `files\[0\], item "f": .*"htp" is not supported`,
		`files: [{uri: "https://me:hunter2/x@host/f"}]`:                 `files\[0\]: .*malformed host`,
		`files: [{uri: "s3://me:hunter2@bucket/f"}]`:                    `files\[0\], item "f": .*takes no keys`,
		`files: [{uri: "hf://me:hunter2@owner/repo"}]`:                  `files\[0\].*takes no user info`,
		`files: [{uri: "https:/host/f?sig=hunter2"}]`:                   `files\[0\].*no host`,
		`files: [{uri: host/f}]`:                                        `files\[0\]: .*no scheme`,
		`baseURI: "htp://me:hunter2@host/", files: [{uri: f}]`:          `files\[0\].*"htp"`,
		`files: [{uri: "hdfs:///f"}]`:                                   `files\[0\].*no NameNode`,
		`files: [{uri: "oci://host/Upper:v1"}]`:                         `files\[0\].*not a repository's name`,
		`files: [{uri: "s3://one/f"}], archives: [{uri: "s3://two/F"}]`: `archives\[0\]: .*"F" is also that of files\[0\]`,
		`files: [{uri: "s3://one/f", name: a}, {uri: "s3://one/g#a"}]`:  `files\[1\]: .*"a" is also that of files\[0\]`,
		`files: [{uri: "s3://one/f", name: a/b}]`:                       `files\[0\]: .*has a slash`,
		`files: [{uri: "s3://one/d/", exclude: ["[a"]}]`:                `files\[0\]: .*gitignore`,
		`files: [{uri: "https://host/f", include: [a]}]`:                `files\[0\].*this is one file`,
		`archives: [{uri: "s3://one/d/"}]`:                              `archives\[0\].*list it under files`,
		`files: [{uri: "hdfs://host/d/", sha256: ` + someDigest + `}]`:  `files\[0\].*remove sha256`,
		`files: [{uri: "s3://one/f"}], prefetch: {nodeSelector: ` +
			`{matchExpressions: [{key: pool, operator: in}]}}`: `prefetch.nodeSelector`,
	} {
		_, err := tn.apply("{apiVersion: jobcache.dev/v1alpha1, kind: JobCache, metadata: {name: data}, spec: {" + spec + "}}")
		if refusal == "" {
			assert.NoError(t, err, spec)
		} else if assert.Error(t, err, spec) {
			assert.Regexp(t, refusal, err.Error())
			assert.NotContains(t, err.Error(), "hunter2")
		}
	}
	assert.Empty(t, tn.origin.SentByClient("f"), "no source is asked")
}

func TestAnInvalidJobCacheThatIsStoredCanBeManaged(t *testing.T) {
	tn := newTenant(t)
	jc := tn.jobCache("stored", files("htp://host/f"))
	require.NoError(t, cluster.api.Patch(t.Context(), jc, client.RawPatch("application/merge-patch+json", []byte(`{"spec": {"maxAge": "1h"}}`))))
	tn.validate()
	tn.awaitReady(jc, string(fault.InvalidSpec))

	eventually(t, func(c *assert.CollectT) {
		tn.reload(jc)
		jc.Labels, jc.Finalizers = map[string]string{"team": "a"}, []string{"example.org/hold"}
		require.NoError(c, cluster.api.Update(t.Context(), jc), "a Go client spells maxAge anew")
		jc.Status.JobCount = 1
		require.NoError(c, cluster.api.Status().Update(t.Context(), jc))
	})
	edited := jc.DeepCopy()
	edited.Spec = files("htp://host/other")
	assert.ErrorContains(t, cluster.api.Patch(t.Context(), edited, client.MergeFrom(jc)), `"htp" is not supported`)
	tn.remove(jc)
	tn.edit(jc, func() { jc.Finalizers = nil })
	tn.awaitGone(jc)
}

// workload is a manifest of kind, with more for its own metadata and for its pod template's.
func workload(kind, own, ofPod string) string {
	const containers = `containers: [{name: task, image: task}]`
	template := func(spec string) string { return "{metadata: {" + ofPod + "}, spec: {" + containers + spec + "}}" }
	version, spec := "apps/v1", ""
	switch job := "{template: " + template(", restartPolicy: Never") + "}"; kind {
	case "Pod":
		version, spec, own = "v1", "{"+containers+"}", ofPod
	case "Job":
		version, spec = "batch/v1", job
	case "CronJob":
		version, spec = "batch/v1", `{schedule: "@daily", jobTemplate: {spec: `+job+`}}`
	case "CronJob's jobTemplate":
		version, kind, spec, own = "batch/v1", "CronJob", `{schedule: "@daily", jobTemplate: {metadata: {`+own+`}, spec: `+job+`}}`, ""
	case "JobSet":
		version, spec = "jobset.x-k8s.io/v1", "{replicatedJobs: [{template: {spec: "+job+"}}]}"
	case "PyTorchJob":
		version, spec = "kubeflow.org/v1", "{pytorchReplicaSpecs: {Worker: "+job+"}}"
	default:
		spec = "{selector: {matchLabels: {app: a}}, template: " + template("") + "}"
	}
	return fmt.Sprintf("{apiVersion: %s, kind: %s, metadata: {name: a, %s}, spec: %s}", version, kind, own, spec)
}

// defineKind makes a custom kind that takes any fields.
func (tn *tenant) defineKind(group, kind string) {
	crd := &unstructured.Unstructured{}
	require.NoError(tn, yaml.Unmarshal(fmt.Appendf(nil, `{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition,
		metadata: {name: %[3]ss.%[1]s, annotations: {api-approved.kubernetes.io: unapproved}},
		spec: {group: %[1]s, scope: Namespaced, names: {kind: %[2]s, plural: %[3]ss}, versions: [{name: v1, served: true, storage: true,
		schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`, group, kind, strings.ToLower(kind)), crd))
	require.NoError(tn, client.IgnoreAlreadyExists(cluster.api.Create(tn.Context(), crd)))
	eventually(tn.T, func(c *assert.CollectT) {
		_, err := tn.apply(workload(kind, "", ""))
		require.NoError(c, err)
	})
}

// podMetadata says where each kind has its pods' metadata.
var podMetadata = map[string]string{
	"Job": "spec.template.metadata", "Deployment": "spec.template.metadata", "StatefulSet": "spec.template.metadata",
	"DaemonSet": "spec.template.metadata", "ReplicaSet": "spec.template.metadata", "Pod": "metadata",
	"CronJob": "spec.jobTemplate.spec.template.metadata", "CronJob's jobTemplate": "spec.jobTemplate.spec.template.metadata",
	"JobSet": "spec.replicatedJobs[0].template.spec.template.metadata", "PyTorchJob": "spec.pytorchReplicaSpecs.Worker.template.metadata",
}

func (tn *tenant) defineCustomKinds() {
	tn.defineKind("jobset.x-k8s.io", "JobSet")
	tn.defineKind("kubeflow.org", "PyTorchJob")
}

func TestKeysWithNoEffectAreWarnedOf(t *testing.T) {
	tn := newTenant(t)
	tn.validate()
	tn.defineCustomKinds()
	tn.jobCache("data", files(tn.serve("a", "one")))
	const plain, use = "labels: {app: a}", "labels: {app: a, jobcache.dev/use: data}"
	for kind, at := range podMetadata {
		for _, c := range []struct{ own, ofPod, warning string }{
			{"", use + ", annotations: {jobcache.dev/containers: task}", ""},
			{use, use, ""},
			{"labels: {jobcache.example.org/team: a}", plain, ""},
			{use, plain, "jobcache.dev/use has no effect here; it is a pod's label, so put it in AT.labels"},
			{"annotations: {jobcache.dev/use: data}", plain, "put it in AT.labels"},
			{"annotations: {jobcache.dev/also-use: x}", use, "it is a pod's annotation, so put it in AT.annotations"},
			{"labels: {jobcache.dev/uses: data}", plain, "did you mean the label jobcache.dev/use, in AT.labels?"},
			{"", plain + ", annotations: {jobcache.dev/use: data}", "AT.annotations: jobcache.dev/use has no effect here; it is a pod's label, so put it in AT.labels"},
			{"", "labels: {app: a, jobcache.dev/use: data, jobcache.dev/also-use: x}", "put it in AT.annotations"},
			{"", plain + ", annotations: {jobcache.dev/also-use: x}", "has no effect without the label jobcache.dev/use"},
			{"", use + ", annotations: {jobcache.dev/alsouse: x}", "did you mean the annotation jobcache.dev/also-use"},
		} {
			if kind == "Pod" && c.own != "" {
				continue
			}
			manifest := workload(kind, c.own, c.ofPod)
			warnings, err := tn.apply(manifest)
			require.NoError(t, err, manifest)
			if c.warning == "" {
				assert.Empty(t, warnings, manifest)
			} else {
				assert.Contains(t, warnings, strings.ReplaceAll(c.warning, "AT", at), manifest)
				assert.NotContains(t, warnings, "\n", manifest)
			}
		}
	}
	for typed, meant := range map[string]string{
		"jobcache.io/use": "use", "jobcache/use": "use", "jobcache.dev.use": "use", "job-cache.dev/use": "use", "jobcache.dev/Use": "use",
		"jobcache.dev/jobs": "job", "jobcache.dev/splitOf": "split-of", "jobcache.dev/split_size": "split-size",
		"jobcache.dev/split": "split-of", "jobcache.dev/sectionsize": "section-size", "jobcache.dev/also": "also-use",
	} {
		warnings, err := tn.apply(workload("Pod", "", "labels: {"+typed+": x}"))
		require.NoError(t, err)
		assert.Regexp(t, typed+" is unknown.* jobcache.dev/"+meant+",", warnings)
	}

	served, _ := tn.agent().start("served", using("data"))
	tn.reload(served)
	copied := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: tn.namespace, Name: "copy", Labels: served.Labels, Annotations: served.Annotations}, Spec: served.Spec}
	warnings, err := tn.warned(func(c client.Client) error { return c.Create(t.Context(), copied) })
	require.NoError(t, err)
	assert.Empty(t, warnings, "jobcache's own keys are known")
}

func TestValidationSeesOnlyWhatMentionsJobcacheAndFailsOpen(t *testing.T) {
	tn := newTenant(t)
	tn.validate()
	tn.defineCustomKinds()
	tn.jobCache("data", files(tn.serve("a", "one")))
	broken := httptest.NewTLSServer(http.NotFoundHandler())
	defer broken.Close()

	// With failurePolicy Fail, whatever reaches the webhook is refused, and so is any error in a condition.
	tn.installValidation("closed", broken.URL, func(webhook *admissionv1.ValidatingWebhook) {
		webhook.FailurePolicy = new(admissionv1.Fail)
	})
	tn.chooseValidation("closed")
	eventually(t, func(c *assert.CollectT) {
		_, err := tn.apply(badJobCache)
		require.ErrorContains(c, err, "failed calling webhook")
	})
	for kind := range podMetadata {
		_, err := tn.apply(workload(kind, "", "labels: {app: a}"))
		assert.NoError(t, err, kind)
	}
	tn.pod("bare")
	pod, _ := tn.agent().start("labelled", using("data")) // which must cost no second call
	tn.edit(pod, func() { pod.Labels["team"] = "a" })
	tn.edit(pod, func() { delete(pod.Labels, v1alpha1.LabelUse) })

	tn.installValidation("open", broken.URL, func(*admissionv1.ValidatingWebhook) {})
	tn.chooseValidation("open")
	eventually(t, func(c *assert.CollectT) {
		_, err := tn.apply(badJobCache)
		require.NoError(c, err)
	})
}

func TestALabelledPodWithoutItsVolumesIsRefused(t *testing.T) {
	tn := newTenant(t)
	tn.validate()
	tn.jobCache("data", files(tn.serve("a", "one")))
	tn.jobCache("libs", mountedAt("/libs", linked(files(tn.serve("b", "two")))))
	whole := tn.pod("whole", using("data"), annotated(v1alpha1.AnnotationAlsoUse, " libs,\ndata"), workingIn("/work"),
		withContainer("other"), annotated(v1alpha1.AnnotationContainers, "task, "))

	// The policy is given a label that the webhook does not know, and so sees pods that no webhook has mended.
	const label = "test/use"
	policy, binding := &admissionv1.ValidatingAdmissionPolicy{}, &admissionv1.ValidatingAdmissionPolicyBinding{}
	renamed := chart.Objects{}
	for name, object := range validation.chart {
		renamed[name] = []byte(strings.ReplaceAll(string(object), v1alpha1.LabelUse, label))
	}
	renamed.Get(t, "ValidatingAdmissionPolicy/jobcache-pods", policy)
	renamed.Get(t, "ValidatingAdmissionPolicyBinding/jobcache-pods", binding)
	require.NoError(t, cluster.api.Create(t.Context(), policy))
	require.NoError(t, cluster.api.Create(t.Context(), binding))
	try := func(change podOption) error {
		pod := newPod("pod", labelled(label, "data"))
		pod.Namespace, pod.Annotations, pod.Spec = tn.namespace, whole.DeepCopy().Annotations, *whole.Spec.DeepCopy()
		change(pod)
		return cluster.api.Create(t.Context(), pod, client.DryRunAll)
	}
	eventually(t, func(c *assert.CollectT) {
		require.ErrorContains(c, try(func(pod *corev1.Pod) { pod.Annotations, pod.Spec = nil, newPod("").Spec }), `without the items of JobCache "data"`)
	})
	assert.NoError(t, try(func(*corev1.Pod) {}))
	assert.ErrorContains(t, try(labelled(label, "another")), `without the items of JobCache "another"`)
	assert.ErrorContains(t, try(annotated(v1alpha1.AnnotationAlsoUse, "libs,more")), `without the items of JobCache "more"`)
	assert.ErrorContains(t, try(annotated(v1alpha1.AnnotationContainers, "")), `container "other" would start without`)

	existing := tn.pod("existing")
	tn.edit(existing, func() { labelled(label, "data")(existing) })
}
