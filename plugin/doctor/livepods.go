package doctor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/internal/probe"
	"github.com/jobcache/jobcache/plugin/status"
)

const (
	// eager and fuse end the names of a node's two JobCaches, and are their mount paths.
	eager, fuse  = "eager", "fuse"
	pollInterval = 500 * time.Millisecond
	// steps is how many times the live check can wait for its Timeout while it needs the server.
	steps = 4
)

var errTimeout = errors.New("--timeout has passed")

// metadata makes the server the object's owner, so that deleting that one pod deletes everything.
func (l *live) metadata(suffix string) metav1.ObjectMeta {
	metadata := metav1.ObjectMeta{Namespace: l.Namespace, Name: l.name + "-" + suffix}
	if l.server != nil {
		metadata.OwnerReferences = []metav1.OwnerReference{
			{APIVersion: "v1", Kind: "Pod", Name: l.server.Name, UID: l.server.UID},
		}
	}
	return metadata
}

// pod returns a pod that runs `jobcache probe` on a node, and that Pod Security's restricted level admits.
func (l *live) pod(suffix, node string, args ...string) *corev1.Pod {
	model := l.template.Containers[0]
	onNode := corev1.NodeSelectorTerm{MatchFields: []corev1.NodeSelectorRequirement{
		{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{node}},
	}}
	// A ResourceQuota may demand these, and a LimitRange that they are close.
	withCPU := func(cpu string) corev1.ResourceList {
		return corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(cpu), corev1.ResourceMemory: resource.MustParse("128Mi")}
	}
	metadata := l.metadata(suffix)
	// A mesh's proxy would keep the agents from the server.
	metadata.Labels = map[string]string{"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"}
	metadata.Annotations = map[string]string{"linkerd.io/inject": "disabled"}
	return &corev1.Pod{ObjectMeta: metadata, Spec: corev1.PodSpec{
		Affinity: &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{onNode}},
		}},
		Tolerations:      []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
		ImagePullSecrets: l.template.ImagePullSecrets, AutomountServiceAccountToken: new(false),
		// The pods end even if this process is killed.
		RestartPolicy: corev1.RestartPolicyNever, ActiveDeadlineSeconds: new(int64(steps * l.Timeout.Seconds())),
		Containers: []corev1.Container{{
			Name: "probe", Image: model.Image, ImagePullPolicy: corev1.PullIfNotPresent, Args: append([]string{"probe"}, args...),
			SecurityContext: model.SecurityContext, TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
			Resources: corev1.ResourceRequirements{Requests: withCPU("100m"), Limits: withCPU("400m")},
		}},
	}}
}

func (l *live) serverPod() *corev1.Pod {
	pod := l.pod("server", l.nodes[0], "serve")
	pod.Spec.Containers[0].ReadinessProbe = &corev1.Probe{
		PeriodSeconds: 1, ProbeHandler: corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt(probe.Port)}},
	}
	return pod
}

// reader returns a pod for node that reads the items that were made for the i-th node.
func (l *live) reader(role, node string, i int, withFUSE bool) *corev1.Pod {
	args := []string{"read", l.seed(i), path.Join("/", eager, probe.File), path.Join("/", eager, probe.Archive)}
	if withFUSE {
		args = append(args, path.Join("/", fuse, probe.Streamed), path.Join("/", fuse, probe.OnDemand))
	}
	pod := l.pod(fmt.Sprint(i, "-", role), node, args...)
	pod.Labels[v1alpha1.LabelUse] = l.seed(i) + "-" + eager
	if withFUSE {
		pod.Annotations[v1alpha1.AnnotationAlsoUse] = l.seed(i) + "-" + fuse
	}
	if l.RuntimeClass != "" {
		pod.Spec.RuntimeClassName = &l.RuntimeClass
	}
	return pod
}

// findings waits for a reader to end, and returns what it found wrong with each item.
func (l *live) findings(ctx context.Context, pod *corev1.Pod, deadline time.Time) (findings map[string]string, err error) {
	// The pod itself may never end, if a webhook has given it a sidecar.
	succeeded := func(pod *corev1.Pod) bool { return ended(pod) != nil && ended(pod).ExitCode == 0 }
	if err := l.awaitPod(ctx, pod, deadline, succeeded); err != nil {
		return nil, err
	}
	if err := json.Unmarshal([]byte(ended(pod).Message), &findings); err != nil {
		return nil, fmt.Errorf("the pod %s left no findings: %w", pod.Name, err)
	}
	return findings, nil
}

// ended returns how the probe's container has ended, or nil.
func ended(pod *corev1.Pod) *corev1.ContainerStateTerminated {
	i := slices.IndexFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.Name == "probe" })
	if i < 0 {
		return nil
	}
	return pod.Status.ContainerStatuses[i].State.Terminated
}

// awaitPod updates pod until it is as wanted. Its error says what stood in the way.
func (l *live) awaitPod(ctx context.Context, pod *corev1.Pod, deadline time.Time, wanted func(*corev1.Pod) bool) error {
	err := l.await(ctx, deadline, func() (bool, error) {
		err := l.Client.Get(ctx, client.ObjectKeyFromObject(pod), pod)
		return wanted(pod) || ended(pod) != nil || job.Finished(pod), err
	})
	switch {
	case err != nil && !errors.Is(err, errTimeout):
		return err
	case wanted(pod):
		return nil
	case ended(pod) != nil:
		return fmt.Errorf("the pod %s failed: %s %s", pod.Name, ended(pod).Reason, ended(pod).Message)
	}
	warning, err := l.lastWarning(ctx, pod)
	return errors.Join(fmt.Errorf("the pod %s is %s: %s", pod.Name, pod.Status.Phase, cmp.Or(warning, "--timeout may be too short")), err)
}

// lastWarning returns the message of a pod's latest warning, if it has any.
func (l *live) lastWarning(ctx context.Context, pod *corev1.Pod) (string, error) {
	var events corev1.EventList
	about := client.MatchingFields{"involvedObject.uid": string(pod.UID), "type": corev1.EventTypeWarning}
	if err := l.Client.List(ctx, &events, client.InNamespace(pod.Namespace), about); err != nil || len(events.Items) == 0 {
		return "", err
	}
	return slices.MaxFunc(events.Items, func(a, b corev1.Event) int { return status.LastSeen(a).Compare(status.LastSeen(b)) }).Message, nil
}

func (l *live) await(ctx context.Context, deadline time.Time, check func() (done bool, err error)) error {
	for {
		if done, err := check(); done || err != nil {
			return err
		}
		if l.Clock.Now().After(deadline) {
			return errTimeout
		}
		if err := l.Pause(ctx, pollInterval); err != nil {
			return err
		}
	}
}
