package job

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/jobcache/jobcache/internal/content"
)

// Launcher describes a system, such as Spark, whose pods are grouped into runs by labels rather than by their owners.
type Launcher struct {
	// Kind is the kind that the JobCache's status shows for such a job.
	Kind string `json:"kind"`
	// Labels are the keys that a pod must all have. Pods with the same values for them form one job.
	Labels []string `json:"labels"`
	// NameLabel is the label whose value the status shows as the job's name. The default is the first of Labels.
	NameLabel string `json:"nameLabel,omitempty"`
	// OwnerKind, if set, makes the run last as long as its pods' topmost owner of this kind.
	OwnerKind string `json:"ownerKind,omitempty"`
	// Service is true if the run never finishes and replaces its pods, as a Deployment does.
	Service bool `json:"service,omitempty"`
}

// Launchers is a list of launchers. The first one whose labels a pod has decides the pod's job.
type Launchers []Launcher

var builtIn = Launchers{
	{Kind: "SparkApplication", Labels: []string{"spark-app-selector"}},
	{
		Kind: kindJobSet, Labels: []string{"jobset.sigs.k8s.io/jobset-uid"},
		NameLabel: "jobset.sigs.k8s.io/jobset-name", OwnerKind: kindJobSet,
	},
	{
		// The leaders' StatefulSet keeps a ControllerRevision for each template, so an old pin is deleted when its
		// template leaves that history.
		Kind:      "LeaderWorkerSet",
		Labels:    []string{"leaderworkerset.sigs.k8s.io/name", "leaderworkerset.sigs.k8s.io/template-revision-hash"},
		OwnerKind: kindStatefulSet, Service: true,
	},
}

// NewLaunchers validates the launchers from the chart, and returns them followed by the built-in ones.
func NewLaunchers(extra []Launcher) (Launchers, error) {
	for i, launcher := range extra {
		if problem := launcher.problem(); problem != "" {
			return nil, fmt.Errorf("the chart's launchers[%d] %s", i, problem)
		}
	}
	return slices.Concat(extra, builtIn), nil
}

func (l Launcher) problem() string {
	_, isOwner := apiVersions[l.Kind]
	switch {
	case len(validation.IsDNS1035Label(strings.ToLower(l.Kind))) > 0:
		return fmt.Sprintf("has the kind %q; give it one such as PyTorchJob", l.Kind)
	case l.Kind == kindLabel || isOwner && l.Kind != kindJobSet:
		return fmt.Sprintf("has the kind %s, which jobs without a launcher have; give it the launcher's own kind", l.Kind)
	case len(l.Labels) == 0:
		return "has no labels; list those that mark one run"
	}
	for _, key := range append([]string{l.nameLabel()}, l.Labels...) {
		if len(validation.IsQualifiedName(key)) > 0 {
			return fmt.Sprintf("names %q, which cannot be a label's key; give the key alone, with no value", key)
		}
	}
	return ""
}

func (l Launcher) nameLabel() string { return cmp.Or(l.NameLabel, l.Labels[0]) }

// jobOf returns the job that a launcher's labels put a pod in, if any launcher's do.
func (l Launchers) jobOf(pod *corev1.Pod) (content.Job, bool) {
	for _, launcher := range l {
		values := make([]string, len(launcher.Labels))
		for i, key := range launcher.Labels {
			values[i] = pod.Labels[key]
		}
		if !slices.Contains(values, "") {
			return newJob(pod, launcher.Kind, cmp.Or(pod.Labels[launcher.nameLabel()], values[0]), values...), true
		}
	}
	return content.Job{}, false
}

// Of returns the launcher of a job, or the zero Launcher if it has none.
func (l Launchers) Of(job content.Job) Launcher {
	if i := slices.IndexFunc(l, func(launcher Launcher) bool { return launcher.Kind == job.Kind }); i >= 0 {
		return l[i]
	}
	return Launcher{}
}

// IsService reports whether a job never finishes. Such a job may have to move to a new revision when its bytes are
// gone.
func (l Launchers) IsService(job content.Job) bool {
	services := []string{kindReplicaSet, kindReplicationController, kindStatefulSet, kindDaemonSet}
	return slices.Contains(services, job.Kind) || l.Of(job).Service
}
