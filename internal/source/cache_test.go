package source

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestACacheIsOnlyForItsNamespaceSecretAndServer(t *testing.T) {
	network, err := NewNetwork(Policy{})
	require.NoError(t, err)
	cacheOf := func(namespace, token, server string) Cache {
		return NewCache(Config{Network: network.For(&Tenant{Namespace: namespace}), Secret: Secret{"token": []byte(token)}}, server)
	}
	cacheOf("team", "token", "server").Put("key", []byte("value"))
	value, _ := cacheOf("team", "token", "server").Get("key")
	assert.Equal(t, "value", string(value))
	for _, other := range []Cache{cacheOf("other", "token", "server"), cacheOf("team", "other", "server"), cacheOf("team", "token", "other")} {
		_, ok := other.Get("key")
		assert.False(t, ok)
	}
}

func TestACacheIsBoundedInBytes(t *testing.T) {
	cache, value := Cache{store: newCacheStore()}, make([]byte, 1<<20)
	has := func(key string) bool {
		_, ok := cache.Get(key)
		return ok
	}
	for i := range 40 {
		cache.Put(fmt.Sprint(i), value)
		cache.Put("rewritten", value)
	}
	cache.Put("too long", make([]byte, MaxCachedBytes+1))
	assert.Equal(t, 31, cache.store.values.Len())
	assert.True(t, has("39") && has("rewritten"))
	assert.False(t, has("0") || has("too long"))
}
