//go:build soak

package soak

import (
	"context"
	"fmt"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

func (s *soak) setQuota(namespace string) {
	s.limited[namespace] = true
	s.Kubectl(s.t, "annotate", "namespace", namespace, fmt.Sprint(v1alpha1.AnnotationQuota, "=", quota))
}

// watchQuotas holds each namespace's pods to its quota. Pages and prefetches are left out, since they may pass it for
// a moment after an agent's restart.
func (s *soak) watchQuotas(ctx context.Context) {
	var caches v1alpha1.NodeCacheList
	_ = s.Client.List(ctx, &caches) // There are none while the API server is down.
	for _, cache := range caches.Items {
		for _, usage := range cache.Status.Namespaces {
			if s.limited[usage.Name] && usage.PodBytes > quota {
				s.t.Errorf("the pods of %s hold %d bytes on %s, past their quota", usage.Name, usage.PodBytes, cache.Name)
			}
		}
	}
}
