package status

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/jobcache/jobcache/plugin/session"
)

func TestAFrameReplacesTheLastOnATerminal(t *testing.T) {
	streams, _, out, _ := genericiooptions.NewTestIOStreams()
	s := screen{Session: &session.Session{IOStreams: streams}}
	require.NoError(t, s.redraw("fits\n\nwraps\nlost\n", 4, 5))
	require.NoError(t, s.redraw("next\n", 4, 5))
	assert.Equal(t, "fits\n\nwraps\n\x1b[4A\x1b[Jnext\n", out.String())
}
