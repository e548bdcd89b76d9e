package placement

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
)

// readyOn is a reader in which every key is ready on the given nodes, with the given number of bytes on disk.
type readyOn struct {
	client.Reader
	diskBytes map[string]int64
}

func (r readyOn) List(_ context.Context, into client.ObjectList, _ ...client.ListOption) error {
	list := into.(*v1alpha1.CacheEntryList)
	for node, bytes := range r.diskBytes {
		ready := metav1.Condition{
			Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue, Reason: v1alpha1.ReasonCached,
		}
		list.Items = append(list.Items, v1alpha1.CacheEntry{
			Spec:   v1alpha1.CacheEntrySpec{NodeName: node},
			Status: v1alpha1.CacheEntryStatus{DiskBytes: bytes, Conditions: []metav1.Condition{ready}},
		})
	}
	return nil
}

func TestAnOnDemandItemCountsForWhatIsOnDisk(t *testing.T) {
	items := []content.Item{
		{Entry: content.Entry{Key: "eager", Size: 50}},
		{Entry: content.Entry{Key: "paged", Size: 1000, OnDemand: true}},
	}
	w := cachedBytesMemo{recent: cache.NewLRUExpireCache(1)}
	found, err := w.of(t.Context(), readyOn{diskBytes: map[string]int64{"none": 0, "some": 300, "all": 4096}}, "tenant", items)
	require.NoError(t, err)
	assert.Equal(t, map[string]nodeBytes{"none": {ready: 50}, "some": {ready: 350}, "all": {ready: 1050}}, found.nodes)
}
