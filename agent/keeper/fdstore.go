// Package keeper keeps FUSE connections open while no agent is running. A connection lives as long as any process has
// its descriptor, so the agent, the node's keeper and the next keeper all send each other the descriptors that they have.
package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// format is the version of a message. A keeper passes on messages of any version: only an agent reads the State.
	format     = 1
	maxMessage = 16 << 10
	maxFiles   = 4
	// sendTimeout is how long Add waits for a process that does not read its socket.
	sendTimeout = 2 * time.Second
)

// Connection is one FUSE connection, and what a new agent needs to serve it.
type Connection struct {
	Format int    `json:"format"`
	ID     string `json:"id"`
	State  []byte `json:"state"`
	// Files begins with the /dev/fuse descriptor. The FDStore closes them once the connection has ended.
	Files []*os.File `json:"-"`
}

// Understood reports whether a connection was made by a release whose State this one can read.
func (c *Connection) Understood() bool { return c.Format == format }

// FDStore holds this process's FUSE connections, and shares them with other processes, as systemd's store of file
// descriptors does for a service. Its zero value is ready to use.
type FDStore struct {
	// Received, if set, is called for each new connection that came from another process.
	Received func(*Connection)

	mu   sync.Mutex
	held map[string]*Connection
	// sockets lead to the other processes.
	sockets []*net.UnixConn
	// sending counts the messages that have yet to be written to those.
	sending atomic.Int64
}

// Add takes over a new connection's files, and sends them to the other processes. It waits briefly for that,
// so that the connection outlives this process from the moment that it is used.
func (s *FDStore) Add(id string, state []byte, files ...*os.File) {
	s.add(&Connection{Format: format, ID: id, State: state, Files: files}, nil)
	for deadline := time.Now().Add(sendTimeout); s.sending.Load() > 0 && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
}

// add reports whether the connection is new. If so, it is sent to all processes except the one that it came from.
func (s *FDStore) add(c *Connection, from *net.UnixConn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held[c.ID] != nil {
		c.close()
		return false
	}
	if s.held == nil {
		s.held = map[string]*Connection{}
	}
	s.held[c.ID] = c
	for _, socket := range s.sockets {
		if socket != from {
			s.send(c, socket)
		}
	}
	return true
}

// send works in the background, since the other process may be stopped.
func (s *FDStore) send(c *Connection, socket *net.UnixConn) {
	s.sending.Add(1)
	go func() {
		defer s.sending.Add(-1)
		// An error means that the connection has ended, or that the other process has, which exchange notices too.
		_ = c.writeTo(socket, nil)
	}()
}

func (c *Connection) close() {
	for _, file := range c.Files {
		_ = file.Close()
	}
}

// prune closes the connections whose last mount is gone. Waiting in poll instead would wake this process for every read.
func (s *FDStore) prune() {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.held, func(_ string, c *Connection) bool {
		polled := []unix.PollFd{{Fd: int32(c.Files[0].Fd())}}
		_, _ = unix.Poll(polled, 0)
		if polled[0].Revents&unix.POLLERR == 0 {
			return false
		}
		c.close()
		return true
	})
}

// exchange sends and receives connections until the other process closes the socket.
func (s *FDStore) exchange(socket *net.UnixConn) error {
	s.mu.Lock()
	s.sockets = append(s.sockets, socket)
	for _, c := range s.held {
		s.send(c, socket)
	}
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.sockets = slices.DeleteFunc(s.sockets, func(other *net.UnixConn) bool { return other == socket })
		_ = socket.Close()
	}()
	for {
		c, err := receive(socket)
		if err != nil {
			return err
		}
		if s.add(c, socket) && s.Received != nil {
			s.Received(c)
		}
	}
}

// writeTo calls itself once for each file, to keep prune from closing a descriptor before the message is written.
func (c *Connection) writeTo(conn *net.UnixConn, fds []int) error {
	if len(fds) == len(c.Files) {
		message, err := json.Marshal(c)
		if err == nil {
			_, _, err = conn.WriteMsgUnix(message, unix.UnixRights(fds...), nil)
		}
		return err
	}
	raw, err := c.Files[len(fds)].SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = c.writeTo(conn, append(fds, int(fd))) })
	return errors.Join(closed, err)
}

func receive(conn *net.UnixConn) (*Connection, error) {
	message, control := make([]byte, maxMessage), make([]byte, unix.CmsgSpace(4*maxFiles))
	n, controlSize, flags, _, err := conn.ReadMsgUnix(message, control)
	if err != nil {
		return nil, err
	}
	c := &Connection{}
	parts, err := unix.ParseSocketControlMessage(control[:controlSize])
	for i := range parts {
		fds, _ := unix.ParseUnixRights(&parts[i])
		for _, fd := range fds {
			c.Files = append(c.Files, os.NewFile(uintptr(fd), "kept descriptor"))
		}
	}
	if err == nil && (len(c.Files) == 0 || flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0) {
		err = fmt.Errorf("a message of %d bytes and %d descriptors is incomplete", n, len(c.Files))
	}
	if err == nil {
		err = json.Unmarshal(message[:n], c)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}
