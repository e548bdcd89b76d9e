//go:build soak

package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	reference "github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/test/sandbox"
)

const (
	shortPause = 2 * time.Second
	// longPause outlasts the retention, counted from when the last pod has gone.
	longPause = retention + 5*time.Second
)

// step is one thing that a job's user does or waits for. It is tried at each tick until it returns true.
type step func(context.Context, *soak, *job) bool

// plan is what happens to a Job, or to a Deployment, which ends with its last step.
type plan struct {
	service bool
	steps   []step
}

// shuffledPlans returns one plan of each kind. Each changes a source first, so that a lost pin shows as other bytes.
func shuffledPlans(random *rand.Rand) []plan {
	plans := []plan{{}, {}, {}, {}}
	for _, pause := range []time.Duration{shortPause, longPause} {
		plans = append(plans, plan{steps: []step{
			awaitReports(1), suspend(true), changeSource, awaitNoOldPods, wait(pause), suspend(false),
		}}, plan{service: true, steps: []step{
			awaitReports(1), changeSource, scaleUp, awaitReports(3),
			rollForward, awaitReports(1), awaitNoOldPods, wait(pause), rollBack, awaitReports(2),
		}})
	}
	for _, withRevision := range []bool{false, true} {
		plans = append(plans, plan{steps: []step{
			awaitReports(1), changeSource, deletePin(withRevision),
		}}, plan{service: true, steps: []step{
			awaitReports(1), changeSource, deletePin(withRevision), scaleUp, awaitEveryReplica,
		}})
	}
	random.Shuffle(len(plans), func(a, b int) { plans[a], plans[b] = plans[b], plans[a] })
	return plans
}

// advance takes as many of a job's steps as it can now.
func (s *soak) advance(ctx context.Context, j *job) {
	for len(j.steps) > 0 && j.steps[0](ctx, s, j) {
		j.steps, j.stepBegan, j.reportsBeforeStep = j.steps[1:], time.Now(), s.judge.reportsOf(j.run)
	}
}

func awaitReports(count int) step {
	return func(_ context.Context, s *soak, j *job) bool {
		return s.judge.reportsOf(j.run) >= j.reportsBeforeStep+count
	}
}

func awaitEveryReplica(_ context.Context, s *soak, j *job) bool {
	return s.judge.podsHeardOf(j.run) >= j.replicas()
}

func wait(length time.Duration) step {
	return func(_ context.Context, _ *soak, j *job) bool { return time.Since(j.stepBegan) >= length }
}

// awaitNoOldPods waits until a suspended Job's pods, or those of a service's other templates, have ended.
func awaitNoOldPods(ctx context.Context, s *soak, j *job) bool {
	pods, err := s.podsOf(ctx, j)
	return err == nil && !slices.ContainsFunc(pods, func(pod corev1.Pod) bool {
		return !finished(&pod) && (j.suspended || pod.Labels[runLabel] != j.run.name)
	})
}

func changeSource(_ context.Context, s *soak, j *job) bool {
	s.change(j.cache.items[s.sources.random.IntN(len(j.cache.items))])
	return true
}

// patchSpec fails while the API server is down. A step that is tried again must send the same patch.
func (s *soak) patchSpec(ctx context.Context, j *job, spec string, args ...any) bool {
	patch := client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"spec": `+spec+`}`, args...))
	// Not into j.Object, which the judge reads meanwhile.
	return s.Client.Patch(ctx, j.DeepCopyObject().(client.Object), patch) == nil
}

func suspend(suspended bool) step {
	return func(ctx context.Context, s *soak, j *job) bool {
		if !s.patchSpec(ctx, j, `{"suspend": %t}`, suspended) {
			return false
		}
		j.suspended = suspended
		if !suspended {
			s.counts["jobs resumed"]++
		}
		return true
	}
}

func scaleUp(ctx context.Context, s *soak, j *job) bool {
	if !s.patchSpec(ctx, j, `{"replicas": %d}`, j.replicas()+1) {
		return false
	}
	j.addedReplicas++
	return true
}

func rollForward(ctx context.Context, s *soak, j *job) bool {
	return s.rollTo(ctx, j, s.judge.expect(j, j.GetName()+"-next"), "services rolled forward")
}

// rollBack restores the first template, as `kubectl rollout undo` does, so that its ReplicaSet gets pods again.
func rollBack(ctx context.Context, s *soak, j *job) bool {
	first := s.judge.expect(j, j.GetName())
	first.rolledBack.Store(true)
	return s.rollTo(ctx, j, first, "services rolled back")
}

func (s *soak) rollTo(ctx context.Context, j *job, r *run, counted string) bool {
	if !s.patchSpec(ctx, j, `{"template": {"metadata": {"labels": {%q: %q}}}}`, runLabel, r.name) {
		return false
	}
	j.run = r
	s.counts[counted]++
	return true
}

// deletePin deletes the pin of a job that has a pod, and perhaps the record of its revision, which other jobs may share.
func deletePin(withRevision bool) step {
	return func(ctx context.Context, s *soak, j *job) bool {
		pods, podsErr := s.podsOf(ctx, j)
		pins, pinsErr := s.Pins(ctx, j.GetNamespace(), reference.Reference(j.GetNamespace(), client.ObjectKeyFromObject(j.cache.object())))
		if errors.Join(podsErr, pinsErr) != nil || len(pods) == 0 {
			return false
		}
		for _, pin := range pins {
			if pin.Job.ID != pods[0].Labels[v1alpha1.LabelJobID] {
				continue
			}
			if withRevision && s.deleteRevision(ctx, pin.Revision) != nil || s.Client.Delete(ctx, pin.ConfigMap) != nil {
				return false
			}
			s.counts["pins deleted"]++
			return true
		}
		return false
	}
}

func (s *soak) deleteRevision(ctx context.Context, id string) error {
	var records appsv1.ControllerRevisionList
	err := s.Client.List(ctx, &records, client.InNamespace(sandbox.Release), client.MatchingLabels{"jobcache.dev/kind": "revision"})
	for _, record := range records.Items {
		if err == nil && strings.HasSuffix(record.Name, id) {
			err = client.IgnoreNotFound(s.Client.Delete(ctx, &record))
			s.counts["revisions deleted"]++
		}
	}
	return err
}
