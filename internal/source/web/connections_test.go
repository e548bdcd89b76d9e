package web

import (
	"net"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/netutil"
)

// exclusiveListener hangs up on a connection while another is open.
type exclusiveListener struct {
	net.Listener
	busy sync.Mutex
}

type exclusiveConn struct {
	net.Conn
	release func()
}

func (c *exclusiveConn) Close() error {
	c.release()
	return c.Conn.Close()
}

func (l *exclusiveListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if l.busy.TryLock() {
			return &exclusiveConn{conn, sync.OnceFunc(l.busy.Unlock)}, nil
		}
		_ = conn.Close()
	}
}

func TestAServerThatTakesOneConnectionAtATime(t *testing.T) {
	t.Parallel()
	data := noise(1, 24<<20)
	for name, limit := range map[string]func(net.Listener) net.Listener{
		"others wait":    func(l net.Listener) net.Listener { return netutil.LimitListener(l, 1) },
		"others are cut": func(l net.Listener) net.Listener { return &exclusiveListener{Listener: l} },
	} {
		t.Run(name, func(t *testing.T) {
			server := httptest.NewUnstartedServer(serveBytes(data, `"a"`))
			server.Listener = limit(server.Listener)
			server.Start()
			t.Cleanup(server.Close)
			require.True(t, requireAgreement(t, server.URL+"/weights.bin", data))
		})
	}
}
