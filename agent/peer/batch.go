package peer

import (
	"bytes"
	"errors"
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// writeTimeout frees the place of a node that has lost power or has stopped reading.
const writeTimeout = 30 * time.Second

// batchingConn is a connection below TLS, which would otherwise make a system call for each record of 16 KiB.
type batchingConn struct {
	net.Conn

	mu sync.Mutex
	// gathered is nil unless a batch is under way.
	gathered *bytes.Buffer
}

var batches = sync.Pool{New: func() any {
	const recordOverhead = 8 << 10
	return bytes.NewBuffer(make([]byte, 0, sendBufferSize+recordOverhead))
}}

// batch sends all that is written during a call of write in one system call.
func (c *batchingConn) batch(write func() error) error {
	gathered := batches.Get().(*bytes.Buffer)
	defer batches.Put(gathered)
	gathered.Reset()
	c.gather(gathered)
	err := write()
	c.gather(nil)
	if err != nil {
		return err
	}
	if _, err := c.Write(gathered.Bytes()); err != nil {
		return errors.Join(err, c.Close()) // TLS believes that the records were sent, so nothing may follow.
	}
	return nil
}

func (c *batchingConn) gather(into *bytes.Buffer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.gathered = into
}

func (c *batchingConn) Write(data []byte) (int, error) {
	c.mu.Lock()
	if c.gathered != nil {
		defer c.mu.Unlock()
		return c.gathered.Write(data)
	}
	c.mu.Unlock()
	if err := c.SetWriteDeadline(time.Now().Add(writeTimeout)); err != nil {
		return 0, err
	}
	return c.Conn.Write(data)
}

type batchingListener struct{ net.Listener }

func (l batchingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	// Otherwise the kernel would hold a whole piece for each connection, outside the agent's budget.
	if socket, ok := conn.(syscall.Conn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) {
				_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, sendBufferSize)
			})
		}
	}
	return &batchingConn{Conn: conn}, nil
}
