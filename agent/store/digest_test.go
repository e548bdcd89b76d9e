package store

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
)

func TestAPublicHDFSEntryWithNoDigestScopeIsFoundOnlyByItsKey(t *testing.T) {
	for scope, found := range map[string]bool{"": false, content.AnyNamespace: true} {
		n := newNode(t, mib)
		stored, claimed := file("stored", kib), file("claimed", kib)
		stored.URI, stored.DigestKey, stored.DigestScope = "hdfs://namenode/table", content.KeyOf("digest"), scope
		claimed.DigestKey = stored.DigestKey
		n.cache(stored)
		n.restart()
		assert.Equal(t, found, n.get(holdOf("by digest", claimed)).Entries[0].Hit, scope)
		assert.True(t, n.get(holdOf("by key", stored)).Entries[0].Hit, scope)
	}
}

func TestAnUnverifiedEntryIsFoundOnlyByItsKey(t *testing.T) {
	for _, restart := range []bool{false, true} {
		n, stored, mirror := newNode(t, mib), file("stored", kib), file("mirror", kib)
		stored.DigestKey, mirror.DigestKey = content.KeyOf("digest"), content.KeyOf("digest")
		_, err := n.Acquire(t.Context(), holdOf("first", stored), func(ctx context.Context, e content.Entry, staging *Staging) (Result, error) {
			return Result{Unverified: true}, n.write(ctx, e, staging)
		})
		require.NoError(t, err)
		if restart {
			n.restart()
		}
		assert.False(t, n.get(holdOf("by digest", mirror)).Entries[0].Hit)
		leased := n.get(holdOf("by key", stored)).Entries[0]
		assert.True(t, leased.Hit)
		assert.Equal(t, stored.Key, leased.Key)
	}
}
