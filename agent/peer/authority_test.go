package peer_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/peercert"
)

func TestANodeLearnsOfANewAuthorityWhenAPeerCalls(t *testing.T) {
	w := newWorld(t, calm)
	entry, holder := w.file([]byte("rows")), w.node()
	holder.get(entry)

	renewed, err := peercert.NewAuthority([32]byte{2})
	require.NoError(t, err)
	w.broker.SetAuthority(renewed)
	caller := holder.caller(w.clientCert(renewed, entry.Key), callersKey)
	w.until("the holder admits a client certificate of the new authority", func() bool {
		_, body, _ := caller.ask("piece", "piece=0&key="+string(entry.Key))
		return bytes.Contains(body, []byte("rows"))
	})
}
