package revision

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestDecodedRecordsStayWithinTheirBytes(t *testing.T) {
	cache, record := newDecodedCache(10), &Record{}
	cache.add("a", record, 4)
	cache.add("b", record, 4)
	cache.add("a", record, 4)
	cache.add("c", record, 4)
	assert.Nil(t, cache.get("b"))
	assert.Same(t, record, cache.get("a"))
	assert.Same(t, record, cache.get("c"))

	cache.add("huge", record, 11)
	assert.Nil(t, cache.get("huge"))
}
