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

// Launcher is a system that marks the pods of one run with labels, since their owners alone do not tell the run.
type Launcher struct {
	// Kind is what status calls such a job.
	Kind string `json:"kind"`
	// Labels must all be on a pod. Pods that agree on their values are one job.
	Labels []string `json:"labels"`
	// NameLabel holds the name that status shows. The default is the first of Labels.
	NameLabel string `json:"nameLabel,omitempty"`
	// OwnerKind, if set, says that the run lasts as long as the highest owner of this kind above its pods.
	OwnerKind string `json:"ownerKind,omitempty"`
	// Service is true if the run never finishes, and replaces its pods.
	Service bool `json:"service,omitempty"`
}

// Launchers is the table that decides job identity. The first row that fits a pod applies.
type Launchers []Launcher

var builtIn = Launchers{
	{Kind: "SparkApplication", Labels: []string{"spark-app-selector"}},
	{
		Kind: kindJobSet, Labels: []string{"jobset.sigs.k8s.io/jobset-uid"},
		NameLabel: "jobset.sigs.k8s.io/jobset-name", OwnerKind: kindJobSet,
	},
	{
		// Its leaders' StatefulSet keeps a ControllerRevision for each template, so old pins go with its history.
		Kind:      "LeaderWorkerSet",
		Labels:    []string{"leaderworkerset.sigs.k8s.io/name", "leaderworkerset.sigs.k8s.io/template-revision-hash"},
		OwnerKind: kindStatefulSet, Service: true,
	},
}

// NewLaunchers returns the operator's rows, followed by the built-in ones.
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

// runOf returns the job that a launcher's labels put a pod in.
func (l Launchers) runOf(pod *corev1.Pod) (content.Job, bool) {
	for _, launcher := range l {
		values := make([]string, len(launcher.Labels))
		for i, key := range launcher.Labels {
			values[i] = pod.Labels[key]
		}
		if !slices.Contains(values, "") {
			return named(pod, launcher.Kind, cmp.Or(pod.Labels[launcher.nameLabel()], values[0]), values...), true
		}
	}
	return content.Job{}, false
}

// Of returns the row of a job's kind, or else an empty one.
func (l Launchers) Of(job content.Job) Launcher {
	if i := slices.IndexFunc(l, func(launcher Launcher) bool { return launcher.Kind == job.Kind }); i >= 0 {
		return l[i]
	}
	return Launcher{}
}

// IsService reports whether job never finishes, and so may need to move to another revision when its bytes are gone.
func (l Launchers) IsService(job content.Job) bool {
	services := []string{kindReplicaSet, kindReplicationController, kindStatefulSet, kindDaemonSet}
	return slices.Contains(services, job.Kind) || l.Of(job).Service
}
