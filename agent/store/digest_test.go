package store

import (
	"testing"

	"github.com/stretchr/testify/assert"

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
