package amount

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]int64{
		"500Gi": 500 << 30, "500GiB": 500 << 30, "500G": 500e9, "500gb": 500e9, "1.5Ti": 3 << 39,
		"4096": 4096, "0": 0, " 2 Mi\n": 2 << 20, "50%": 500, "12.5 %": 125, "0%": 0,
	} {
		amount, err := Parse(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, amount.Of(1000), text)
	}
	for _, text := range []string{"", "big", "-1", "-5%", "101%", "NaN%", "%", "1,5Ti", "5Xi", "9Ei"} {
		_, err := Parse(text)
		assert.ErrorContains(t, err, fmt.Sprintf("%q", text))
	}
}

func TestQuota(t *testing.T) {
	for quota, want := range map[Quota]int64{"": Unlimited, "100%": Unlimited, "25%": 250, "1Ki": 1024, "0": 0} {
		assert.Equal(t, want, quota.Of(1000), quota)
	}
	assert.Error(t, Quota("lots").Check())
}
