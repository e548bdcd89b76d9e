// Package inject gives a labelled pod its volume, its environment and its scheduling gate.
package inject

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/placement"
	"github.com/jobcache/jobcache/controllers/validate"
	"github.com/jobcache/jobcache/internal/job"
)

// Path is where the webhook is served.
const Path = "/inject"

const maxJobCaches = 16

// Webhook mutates pods as they are created. It asks no source and writes nothing, and may be called again for the same pod.
type Webhook struct {
	Client   kube.Client
	Pinner   *pin.Pinner
	BaseURI  string
	Runtimes Runtimes
}

// warningsKey finds in a context the warnings of its request, since an admission.Defaulter cannot return any.
type warningsKey struct{}

// Handler returns what is served at Path.
func (w *Webhook) Handler(scheme *runtime.Scheme) http.Handler {
	defaulter := admission.WithDefaulter[*corev1.Pod](scheme, w).Handler
	return &admission.Webhook{Handler: admission.HandlerFunc(func(ctx context.Context, request admission.Request) admission.Response {
		var warnings []string
		response := defaulter.Handle(context.WithValue(ctx, warningsKey{}, &warnings), request)
		return response.WithWarnings(warnings...)
	})}
}

func warn(ctx context.Context, more ...string) {
	if warnings, ok := ctx.Value(warningsKey{}).(*[]string); ok {
		*warnings = append(*warnings, more...)
	}
}

// Default implements admission.Defaulter.
func (w *Webhook) Default(ctx context.Context, pod *corev1.Pod) error {
	request, err := admission.RequestFromContext(ctx)
	if err != nil {
		return err
	}
	pod.Namespace = request.Namespace
	makeReadOnly(pod)
	name, labelled := pod.Labels[v1alpha1.LabelUse]
	if !labelled {
		excludeFromBackup(pod)
		return w.mountItems(ctx, pod, nil, retriedIfRefused(pod))
	}
	if name == "" {
		return fmt.Errorf("the label %s is empty; set it to the name of a JobCache, or remove it", v1alpha1.LabelUse)
	}
	warn(ctx, validate.PodWarnings(&pod.ObjectMeta)...)
	// Every refusal names the JobCache, which is how `kubectl jobcache status` finds it.
	err = w.inject(ctx, pod)
	if named := fmt.Sprintf("JobCache %q", job.LabelledCache(pod)); err != nil && !strings.Contains(err.Error(), named) {
		return fmt.Errorf("%s: %w", named, err)
	}
	return err
}

func (w *Webhook) inject(ctx context.Context, pod *corev1.Pod) error {
	names, err := jobCachesOf(pod)
	if err != nil {
		return err
	}
	podsJob, err := w.Pinner.Launchers.Identify(ctx, w.Client, pod, names)
	if err != nil {
		return err
	}
	retried := retriedIfRefused(pod)
	layouts, waitUntil := make([]layout, len(names)), time.Now().Add(checkPatience)
	for i, name := range names {
		if layouts[i], err = w.layout(ctx, podsJob, name, waitUntil); err != nil {
			return fmt.Errorf("%s: %w", namedBy(i), err)
		}
		if layouts[i].guessed {
			err := fmt.Errorf("%s: %w", namedBy(i), missing(pod.Namespace, name))
			if retried {
				return err
			}
			warn(ctx, err.Error()+". The pod waits until then")
		}
	}
	guessLayouts(pod, layouts)
	for _, mount := range w.Runtimes.nonRecursiveMounts(pod) {
		if slices.Contains(names, mount.jobCache) {
			mount.forgetItems()
		}
	}
	removeWrongGuesses(pod, layouts)
	if err := layouts[0].checkSplit(pod); err != nil {
		return err
	}
	chosen, err := chosenContainers(pod)
	if err != nil {
		return err
	}
	if err := mount(pod, chosen, layouts); err != nil {
		return err
	}
	if err := w.mountItems(ctx, pod, layouts, retried); err != nil {
		return err
	}
	setEnvironment(pod, chosen, layouts)
	excludeFromBackup(pod)
	job.SetOnPod(pod, podsJob)
	holdForJobCaches(pod, layouts)
	placement.Admit(pod, layouts[0].strategy)
	return nil
}

// jobCachesOf returns the label's JobCache, and then the annotation's, each once.
func jobCachesOf(pod *corev1.Pod) ([]string, error) {
	names := []string{job.LabelledCache(pod)}
	if job.IsShared(names[0]) && !job.IsReference(names[0]) {
		return nil, fmt.Errorf("annotation %s: %.160q cannot be a shared JobCache; give the name of its owner's namespace, in lower case",
			v1alpha1.AnnotationNamespace, names[0])
	}
	for _, listed := range userList(pod.Annotations[v1alpha1.AnnotationAlsoUse]) {
		switch name := job.Normalize(pod.Namespace, listed); {
		case !job.IsReference(listed):
			return nil, fmt.Errorf("%s: %.80q cannot be a JobCache's name; list NAME, or OWNER/NAME for a shared one, in lower case", namedBy(1), listed)
		case slices.Contains(names, name):
		case len(names) == maxJobCaches:
			return nil, fmt.Errorf("%s: a pod can use at most %d JobCaches; merge some", namedBy(1), maxJobCaches)
		default:
			names = append(names, name)
		}
	}
	return names, nil
}

// namedBy says where a pod names its i-th JobCache.
func namedBy(i int) string {
	if i == 0 {
		return "label " + v1alpha1.LabelUse
	}
	return "annotation " + v1alpha1.AnnotationAlsoUse
}

// chosenContainers returns those that get the items.
func chosenContainers(pod *corev1.Pod) ([]*corev1.Container, error) {
	all := containers(pod)
	names := userList(pod.Annotations[v1alpha1.AnnotationContainers])
	if len(names) == 0 {
		return all, nil
	}
	var known []string
	for _, container := range all {
		known = append(known, container.Name)
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("annotation %s: the pod has no container %.80q; list some of: %.1024s", v1alpha1.AnnotationContainers, name, strings.Join(known, ", "))
		}
	}
	return slices.DeleteFunc(all, func(container *corev1.Container) bool { return !slices.Contains(names, container.Name) }), nil
}

// userList splits a list of names as users type it.
func userList(text string) []string { return strings.Fields(strings.ReplaceAll(text, ",", " ")) }

// checkSplit refuses split annotations that are malformed, or that name none of the items.
func (l *layout) checkSplit(pod *corev1.Pod) error {
	if l.guessed {
		return nil // The placer reports a split that it cannot use.
	}
	split, err := placement.SplitOf(pod, l.mountPath)
	if split == nil || l.invalid != nil {
		return err
	}
	if names := l.names(); !slices.Contains(names, split.Item) {
		return fmt.Errorf("annotation %s: the volume has no item %.256q; begin the path with one of: %.1024s",
			v1alpha1.AnnotationSplitOf, split.Item, strings.Join(names, ", "))
	}
	return nil
}

func containers(pod *corev1.Pod) []*corev1.Container {
	var all []*corev1.Container
	for _, list := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range list {
			all = append(all, &list[i])
		}
	}
	return all
}
