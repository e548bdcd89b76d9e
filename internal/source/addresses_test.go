package source

import (
	"net"
	"net/netip"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestConnectionsAreSpreadOverTheAddressesThatWork(t *testing.T) {
	// Nothing listens at the first of the name's addresses, and the policy denies the last.
	port := "0"
	for _, address := range []string{"127.0.6.2", "127.0.6.3", "127.0.6.4", "127.0.6.5"} {
		listener, err := net.Listen("tcp", net.JoinHostPort(address, port))
		require.NoError(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		port = strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
	}
	network := inCluster(t, Policy{Deny: []string{"127.0.6.5"}}, Tenant{Namespace: "a"})
	var addresses Addresses
	dial := func(times int) map[string]int {
		reached := map[string]int{}
		for range times {
			conn, err := network.DialContext(addresses.Context(t.Context()), "tcp", "many.test:"+port)
			require.NoError(t, err)
			reached[conn.RemoteAddr().(*net.TCPAddr).IP.String()]++
			require.NoError(t, conn.Close())
		}
		return reached
	}
	assert.NotContains(t, dial(5), "127.0.6.5")
	assert.Equal(t, map[string]int{"127.0.6.2": 4, "127.0.6.3": 4, "127.0.6.4": 4}, dial(12))
	addresses.Slow(netip.MustParseAddr("127.0.6.3"))
	assert.Equal(t, map[string]int{"127.0.6.2": 6, "127.0.6.4": 6}, dial(12))
}
