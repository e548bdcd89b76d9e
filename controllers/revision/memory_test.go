package revision

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestMemoryKeepsToItsBudget(t *testing.T) {
	m := newMemory(10)
	held := func() (digests string) {
		for _, digest := range "abcd" {
			if _, ok := m.get(string(digest)); ok {
				digests += string(digest)
			}
		}
		return digests
	}
	for _, digest := range []string{"b", "a", "a", "a"} {
		m.add(digest, make([]byte, 5))
	}
	assert.Equal(t, "ab", held())
	m.add("c", make([]byte, 5))
	assert.Equal(t, "bc", held())
	m.add("d", make([]byte, 11))
	assert.Equal(t, "d", held())
}
