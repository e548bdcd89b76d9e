//go:build soak

package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// slack is what idle connections may add to a process's goroutines, or to its open files.
const slack = 15

// usage has the most goroutines, and open files, of any process of each component.
type usage map[string]float64

func (s *soak) usage() usage {
	most := usage{}
	pods := map[string][]corev1.Pod{"controller": s.Controllers(s.t)}
	for _, node := range s.nodes {
		pods["agent"] = append(pods["agent"], *s.Agent(s.t, node))
	}
	for component := range pods {
		for _, pod := range pods[component] {
			metrics := s.Metrics(s.t, &pod)
			for _, metric := range []string{"go_goroutines", "process_open_fds"} {
				most[component+" "+metric] = max(most[component+" "+metric], metrics[metric])
			}
		}
	}
	return most
}

// requireNoLeak deletes the JobCaches, and waits until all is as it was before the first job.
func (s *soak) requireNoLeak(fresh usage) {
	for _, c := range s.caches {
		s.Delete(s.t, c.object())
	}
	s.WaitNoUsers(s.t)
	s.WaitReady(s.t)
	for _, node := range s.nodes {
		s.waitSilent(node, "no mount of a pod's", `grep 'kubernetes.io~csi\|volume-subpaths' /proc/self/mountinfo || true`)
		agent := s.ContainerPID(s.t, node, sandbox.Release, s.Agent(s.t, node).Name, "agent")
		s.waitSilent(node, "no mount of the agent's", `grep 'store-v1\| - fuse' "/proc/$1/mountinfo" || true`, strconv.Itoa(agent))
		s.waitSilent(node, "no hold, view or entry", `cd "$1"; find holds views entries packed trash -mindepth 1 -maxdepth 1`, store)
		// What a killed agent had half fetched waits 10 minutes to be resumed, unless its room is needed.
		mend := s.fillDisk(node)
		s.waitSilent(node, "an empty store", `find "$1" -mindepth 2`, store)
		mend()
	}
	s.waitNoneSince(time.Time{}, &v1alpha1.CacheEntryList{})
	// What earlier tests pinned on this cluster stays for their own, longer retention.
	s.waitNoneSince(s.installed, &corev1.ConfigMapList{}, client.HasLabels{"jobcache.dev/kind"})
	s.waitNoneSince(s.installed, &appsv1.ControllerRevisionList{}, client.HasLabels{"jobcache.dev/kind"})

	var now usage
	sandbox.Eventually(s.t, "goroutines and open files to be as at the start", func(context.Context) error {
		now = s.usage()
		for name := range fresh {
			if fresh[name] == 0 || now[name] > fresh[name]+slack {
				return fmt.Errorf("they were %v, and are %v", fresh, now)
			}
		}
		return nil
	})
	s.t.Logf("at the start: %v; at the end: %v", fresh, now)
}

// waitSilent waits until a script on a node prints nothing.
func (s *soak) waitSilent(node, what, script string, args ...string) {
	sandbox.Eventually(s.t, what+" on "+node, func(context.Context) error {
		left, err := s.TryOnNode(node, script, args...)
		if left != "" {
			return errors.New(strings.TrimSpace(left))
		}
		return err
	})
}

// waitNoneSince waits until no object is left that was created in that second or later.
func (s *soak) waitNoneSince(since time.Time, list client.ObjectList, options ...client.ListOption) {
	sandbox.Eventually(s.t, fmt.Sprintf("an empty %T", list), func(ctx context.Context) error {
		if err := s.Client.List(ctx, list, options...); err != nil {
			return err
		}
		left, err := meta.ExtractList(list)
		left = slices.DeleteFunc(left, func(object runtime.Object) bool {
			return object.(client.Object).GetCreationTimestamp().Unix() < since.Unix()
		})
		if len(left) > 0 {
			return fmt.Errorf("%d are left, such as %v", len(left), left[0])
		}
		return err
	})
}
