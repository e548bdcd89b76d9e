package text_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/internal/text"
)

func TestClipNeverSplitsACharacter(t *testing.T) {
	for limit, want := range []string{"", "a", "a", "aé", "aé"} {
		assert.Equal(t, want, text.Clip("aé", limit))
	}
}

func TestDecodeFollowsAByteOrderMark(t *testing.T) {
	for _, saved := range []string{"é", "\ufeffé", "\xff\xfe\xe9\x00", "\xfe\xff\x00\xe9"} {
		assert.Equal(t, "é", text.Decode([]byte(saved)), "%q", saved)
	}
	assert.Equal(t, "\xe9", text.Decode([]byte("\xe9")))
}
