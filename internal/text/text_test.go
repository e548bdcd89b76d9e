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
