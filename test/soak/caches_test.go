//go:build soak

package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

const itemsPerCache = 2

// cache is a JobCache.
type cache struct {
	metav1.ObjectMeta
	items  []*item
	maxAge time.Duration
	// sharedWith is the namespace, if any, whose jobs use it besides its own.
	sharedWith string
	// streams gives its files that policy, unless they are on demand.
	streams bool
	// options is its spec, but for the items and maxAge.
	options v1alpha1.JobCacheSpec
}

// createCaches gives each of two tenants every item, so that they share the public ones. The second has a quota,
// and so has a third tenant, which has no Secrets and uses those of the first's JobCaches that are shared with it.
func (s *soak) createCaches(random *rand.Rand) {
	guest := s.Namespace(s.t)
	s.setQuota(guest)
	for tenant := range 2 {
		namespace := s.Namespace(s.t)
		if tenant == 1 {
			s.setQuota(namespace)
		}
		for name, data := range s.sources.secrets {
			s.Create(s.t, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Data: data})
		}
		items := slices.Clone(s.sources.items)
		random.Shuffle(len(items), func(a, b int) { items[a], items[b] = items[b], items[a] })
		for some := range slices.Chunk(items, itemsPerCache) {
			c := &cache{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprint("cache-", len(s.caches))}, items: some}
			c.streams = len(s.caches)%4 == 1 || len(s.caches)%4 == 2
			switch len(s.caches) % 6 {
			case 0:
				c.options.Prefetch = &v1alpha1.Prefetch{}
			case 1:
				c.options.Placement.Strategy = v1alpha1.NoPreference
			case 2:
				c.options.WorkingDirLinks = true
			case 3:
				c.maxAge = 10 * time.Second
			}
			if tenant == 0 {
				c.sharedWith = guest
				c.options.ShareWith = &v1alpha1.ShareWith{
					NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: guest}},
				}
			}
			s.caches = append(s.caches, c)
			s.apply(c)
		}
	}
	for _, it := range s.sources.items {
		it.settle()
	}
}

func (c *cache) object() *v1alpha1.JobCache { return &v1alpha1.JobCache{ObjectMeta: c.ObjectMeta} }

// apply creates the JobCache, or brings its spec up to date.
func (s *soak) apply(c *cache) {
	spec := c.options
	spec.MaxAge = &metav1.Duration{Duration: c.maxAge}
	for _, it := range c.items {
		switch {
		case it.archive:
			spec.Archives = append(spec.Archives, v1alpha1.Archive{Item: it.Item})
		case it.onDemand:
			spec.Files = append(spec.Files, v1alpha1.File{Item: it.Item, FetchPolicy: v1alpha1.OnDemand})
		case c.streams:
			spec.Files = append(spec.Files, v1alpha1.File{Item: it.Item, FetchPolicy: v1alpha1.Streaming})
		default:
			spec.Files = append(spec.Files, v1alpha1.File{Item: it.Item})
		}
	}
	sandbox.Eventually(s.t, c.Name+" to be applied", func(ctx context.Context) error {
		object := c.object()
		_, err := controllerutil.CreateOrUpdate(ctx, s.Client, object, func() error { object.Spec = spec; return nil })
		return err
	})
}

// change gives an item a new version.
func (s *soak) change(it *item) {
	before := it.Item
	s.sources.change(it)
	for _, c := range s.caches {
		if it.Item != before && slices.Contains(c.items, it) {
			s.apply(c)
		}
	}
	it.settle()
}
