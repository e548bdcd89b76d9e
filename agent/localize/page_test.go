package localize

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

func TestACachedWebPageIsRefusedAndFetchedAgain(t *testing.T) {
	const page, file = "<html>Sign in</html>", "twenty bytes of data"
	cache, err := store.Open(store.Config{Disks: []store.Disk{{Path: t.TempDir(), Capacity: amount.Bytes(1 << 20)}}})
	require.NoError(t, err)
	defer cache.Close()
	entry := content.Entry{Key: content.KeyOf("key"), Kind: content.File, URI: "https://host/weights.bin", Size: int64(len(page))}
	// try says what a new job is told when it asks for the entry under a name, while the source has data.
	try := func(name, data string) error {
		revision := content.Revision{ID: name, Retention: time.Hour, Items: []content.Item{{Name: name, Entry: entry}}}
		w := &wait{Localizer: &Localizer{Store: cache}, Volume: Volume{ID: "volume"}, assignment: &brokerapi.Assignment{Revision: revision}}
		hold := store.Hold{ID: w.ID, Job: content.Job{ID: name, Namespace: "team"}, Anchor: t.TempDir(), Revision: revision}
		lease, err := cache.Acquire(t.Context(), hold, func(_ context.Context, _ content.Entry, staging *store.Staging) (store.Result, error) {
			return store.Result{}, os.WriteFile(staging.DataPath(), []byte(data), 0o600)
		})
		require.NoError(t, err)
		return w.refuseCachedPages(lease)
	}

	require.NoError(t, try("page.html", page))
	err = try("weights.bin", file)
	assert.Equal(t, fault.AccessDenied, fault.ReasonOf(err))
	assert.ErrorContains(t, err, "the copy from host is an HTML web page")
	assert.NoError(t, try("weights.bin", file))
}
