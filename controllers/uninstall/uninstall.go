// Package uninstall is what the chart's hooks run before and after `helm uninstall`.
package uninstall

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/job"
)

const (
	page       = 500
	shownPods  = 10
	unmounting = 15 * time.Second
)

// Check fails while a pod needs the agent. Without it, such a pod could neither start nor finish terminating.
func Check(ctx context.Context, c client.Reader) error {
	if err := unused(ctx, c); err != nil {
		return err
	}
	if err := unmounted(ctx, c); err != nil {
		return err
	}
	return unused(ctx, c) // a Job may have made its next pod meanwhile
}

func unused(ctx context.Context, c client.Reader) error {
	var users []string
	for token := ""; ; {
		var pods corev1.PodList
		if err := c.List(ctx, &pods, client.Limit(page), client.Continue(token)); err != nil {
			return err
		}
		for i := range pods.Items {
			if pod := &pods.Items[i]; len(job.Caches(pod)) > 0 && !job.Finished(pod) {
				users = append(users, pod.Namespace+"/"+pod.Name)
			}
		}
		if token = pods.Continue; token == "" {
			break
		}
	}
	if len(users) > 0 {
		return fmt.Errorf("%d pods use a jobcache volume, and would be stranded: %s; delete them or let them finish, then uninstall again",
			len(users), strings.Join(users[:min(len(users), shownPods)], ", "))
	}
	return nil
}

// unmounted waits for the volumes of pods that have only just finished.
func unmounted(ctx context.Context, c client.Reader) error {
	var node string
	err := wait.PollUntilContextTimeout(ctx, time.Second, unmounting, true, func(ctx context.Context) (bool, error) {
		var entries v1alpha1.CacheEntryList
		if err := c.List(ctx, &entries); err != nil {
			return false, err
		}
		for _, entry := range entries.Items {
			if entry.Status.RefCount > 0 {
				node = entry.Spec.NodeName
				return false, nil
			}
		}
		return true, nil
	})
	if err != nil && node != "" {
		return fmt.Errorf("node %s still reports a mounted volume; if the node is gone for good, delete it, then uninstall again", node)
	}
	return err
}

// Clean deletes what the controller made in its own namespace.
func Clean(ctx context.Context, c client.Writer, namespace, lease string) error {
	ours := []client.DeleteAllOfOption{client.InNamespace(namespace), client.HasLabels{kube.LabelKind}}
	return errors.Join(
		c.DeleteAllOf(ctx, &corev1.ConfigMap{}, ours...),
		c.DeleteAllOf(ctx, &corev1.Secret{}, ours...),
		c.DeleteAllOf(ctx, &appsv1.ControllerRevision{}, ours...),
		client.IgnoreNotFound(c.Delete(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: lease}})),
	)
}
