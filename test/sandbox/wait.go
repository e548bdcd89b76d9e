package sandbox

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// WaitFor reads an object repeatedly, into the given value, until check returns nil.
func (c *Cluster) WaitFor(t testing.TB, object client.Object, what string, check func() error) {
	t.Helper()
	key := client.ObjectKeyFromObject(object)
	Eventually(t, key.Name+" "+what, func(ctx context.Context) error {
		// Decoding into the previous value would keep fields that have since been removed.
		fresh := reflect.New(reflect.TypeOf(object).Elem()).Interface().(client.Object)
		fresh.GetObjectKind().SetGroupVersionKind(object.GetObjectKind().GroupVersionKind())
		if err := c.Client.Get(ctx, key, fresh); err != nil {
			return err
		}
		reflect.ValueOf(object).Elem().Set(reflect.ValueOf(fresh).Elem())
		return check()
	})
}

// WaitGone waits until an object no longer exists, or another has taken its name.
func (c *Cluster) WaitGone(t testing.TB, object client.Object) {
	t.Helper()
	Eventually(t, object.GetName()+" to go", func(ctx context.Context) error {
		current := object.DeepCopyObject().(client.Object)
		if err := c.Client.Get(ctx, client.ObjectKeyFromObject(object), current); err != nil {
			return client.IgnoreNotFound(err)
		}
		if object.GetUID() != "" && current.GetUID() != object.GetUID() {
			return nil
		}
		return errors.New("it still exists")
	})
}

// WaitPhase waits for a pod's phase, and updates pod. It fails at once if the pod ends in another.
func (c *Cluster) WaitPhase(t testing.TB, pod *corev1.Pod, phase corev1.PodPhase) {
	t.Helper()
	c.WaitFor(t, pod, "to be "+string(phase), func() error {
		switch pod.Status.Phase {
		case phase:
			return nil
		case corev1.PodSucceeded, corev1.PodFailed:
			return fmt.Errorf("%w: it has %s", ErrGiveUp, pod.Status.Phase)
		default:
			return fmt.Errorf("it is %s", pod.Status.Phase)
		}
	})
}

// WaitRunningOn waits until some pod of a namespace runs on a node, and returns it.
func (c *Cluster) WaitRunningOn(t testing.TB, namespace, node string) *corev1.Pod {
	t.Helper()
	var pods corev1.PodList
	Eventually(t, "a pod to run on "+node, func(ctx context.Context) error {
		running := client.MatchingFields{"spec.nodeName": node, "status.phase": string(corev1.PodRunning)}
		if err := c.Client.List(ctx, &pods, client.InNamespace(namespace), running); err != nil || len(pods.Items) > 0 {
			return err
		}
		return errors.New("none does")
	})
	return &pods.Items[0]
}

// WaitNoUsers waits until the pods that earlier tests left with a jobcache volume are gone.
func (c *Cluster) WaitNoUsers(t testing.TB) {
	t.Helper()
	Eventually(t, "no pod to use jobcache", func(ctx context.Context) error {
		var pods corev1.PodList
		if err := c.Client.List(ctx, &pods, client.HasLabels{"jobcache.dev/job-id"}); err != nil || len(pods.Items) == 0 {
			return err
		}
		return fmt.Errorf("%s/%s does", pods.Items[0].Namespace, pods.Items[0].Name)
	})
}

// WaitComplete waits until a Job has succeeded, and returns its pods. It fails at once if the Job does.
func (c *Cluster) WaitComplete(t testing.TB, job *batchv1.Job) []corev1.Pod {
	t.Helper()
	Eventually(t, job.Name+" to complete", c.Completed(job))
	return c.JobPods(t, job)
}

// Completed is WaitComplete's check, for a wait of another length.
func (c *Cluster) Completed(job *batchv1.Job) func(context.Context) error {
	return func(ctx context.Context) error {
		switch err := c.Client.Get(ctx, client.ObjectKeyFromObject(job), job); {
		case err != nil || job.Status.CompletionTime != nil:
			return err
		case job.Status.Failed > *job.Spec.BackoffLimit:
			return fmt.Errorf("%w: %d of its pods failed", ErrGiveUp, job.Status.Failed)
		default:
			return fmt.Errorf("%d of its pods have succeeded", job.Status.Succeeded)
		}
	}
}

// WaitLog waits until a pod's log contains text, and returns the whole log.
func (c *Cluster) WaitLog(t testing.TB, pod *corev1.Pod, text string) string {
	t.Helper()
	var log string
	Eventually(t, fmt.Sprintf("%s to log %q", pod.Name, text), func(ctx context.Context) (err error) {
		if log, err = c.readLog(ctx, pod); err == nil && !strings.Contains(log, text) {
			return fmt.Errorf("its log is %q", log)
		}
		return err
	})
	return log
}

// WaitEvent waits for an event about an object whose reason or message contains word, and returns it.
func (c *Cluster) WaitEvent(t testing.TB, object client.Object, word string) corev1.Event {
	t.Helper()
	var found corev1.Event
	Eventually(t, fmt.Sprintf("an event on %s with %q", object.GetName(), word), func(ctx context.Context) error {
		about := client.MatchingFields{"involvedObject.name": object.GetName()}
		if uid := object.GetUID(); uid != "" {
			about["involvedObject.uid"] = string(uid)
		}
		var events corev1.EventList
		if err := c.Client.List(ctx, &events, client.InNamespace(object.GetNamespace()), about); err != nil {
			return err
		}
		var seen []string
		for _, found = range events.Items {
			text := found.Reason + ": " + found.Message
			if strings.Contains(text, word) {
				return nil
			}
			seen = append(seen, text)
		}
		return fmt.Errorf("its events are %q", seen)
	})
	return found
}

func podReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}
