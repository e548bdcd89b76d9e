package hadoop

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestANameNodeIsLeftOnceACallerHasGivenUpOnIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := &nameNodes{addresses: []string{"standby"}, lifetime: t.Context(), probe: func(context.Context, string) error { return nil }}
		n.active.Store(new("hung"))
		giveUp := func(after time.Duration) (asked string) {
			ctx, cancel := context.WithTimeout(t.Context(), after)
			defer cancel()
			require.Error(t, n.do(ctx, func(nameNode string) error {
				asked = nameNode
				<-ctx.Done()
				return ctx.Err()
			}))
			return asked
		}
		assert.Equal(t, "hung", giveUp(time.Second))
		assert.Equal(t, "hung", giveUp(15*time.Second), "a short wait says nothing")
		assert.Equal(t, "standby", giveUp(time.Second))
	})
}
