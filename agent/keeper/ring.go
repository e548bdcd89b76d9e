// Package keeper keeps FUSE connections open while the agent is away. A connection lives as long as any process has its
// descriptor, so the agent, the node's keeper and that keeper's successor each pass on all that they hold.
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
	"time"

	"golang.org/x/sys/unix"
)

const (
	// format is the version of a message. A keeper passes on any, and only an agent must understand it.
	format     = 1
	maxMessage = 16 << 10
	maxFiles   = 4
	// sendPatience is how long Add waits for a process that does not read.
	sendPatience = 2 * time.Second
)

// Connection is one FUSE connection, and what a new agent needs to serve it.
type Connection struct {
	Format int    `json:"format"`
	ID     string `json:"id"`
	State  []byte `json:"state"`
	// Files begins with the /dev/fuse descriptor. The ring closes them once the connection has ended.
	Files []*os.File `json:"-"`
}

// Ring is the connections that this process holds.
type Ring struct {
	// Received, if set, is called for each connection that is new and came from another process.
	Received func(*Connection)

	mu    sync.Mutex
	held  map[string]*Connection
	links map[*link]struct{}
}

// link is another process. Its fields but conn belong to the ring's mutex.
type link struct {
	conn *net.UnixConn
	// outbox is what the other side has yet to be sent. An element stays until it is.
	outbox []*Connection
	wake   chan struct{}
}

// Add takes over a new connection's files, and sends it to the other processes. It waits briefly for that,
// so that the connection outlives this process from the moment that it is used.
func (r *Ring) Add(id string, state []byte, files ...*os.File) {
	c := &Connection{Format: format, ID: id, State: state, Files: files}
	r.add(c, nil)
	for deadline := time.Now().Add(sendPatience); r.unsent(c) && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
}

func (r *Ring) unsent(c *Connection) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for l := range r.links {
		if slices.Contains(l.outbox, c) {
			return true
		}
	}
	return false
}

// Understood reports whether a connection was made by a release whose State this one knows.
func (c *Connection) Understood() bool { return c.Format == format }

func (r *Ring) add(c *Connection, from *link) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.held[c.ID] != nil {
		c.close()
		return false
	}
	if r.held == nil {
		r.held = map[string]*Connection{}
	}
	r.held[c.ID] = c
	for l := range r.links {
		if l != from {
			l.outbox = append(l.outbox, c)
			select {
			case l.wake <- struct{}{}:
			default:
			}
		}
	}
	return true
}

func (c *Connection) close() {
	for _, file := range c.Files {
		_ = file.Close()
	}
}

// prune lets go of the connections whose last mount is gone. Waiting in poll instead would wake this process for every read.
func (r *Ring) prune() {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.held, func(_ string, c *Connection) bool {
		polled := []unix.PollFd{{Fd: int32(c.Files[0].Fd())}}
		_, _ = unix.Poll(polled, 0)
		if polled[0].Revents&unix.POLLERR == 0 {
			return false
		}
		c.close()
		return true
	})
}

// exchange sends and receives connections until the other side goes.
func (r *Ring) exchange(conn *net.UnixConn) error {
	l := &link{conn: conn, wake: make(chan struct{}, 1)}
	r.mu.Lock()
	if r.links == nil {
		r.links = map[*link]struct{}{}
	}
	r.links[l], l.outbox = struct{}{}, slices.Collect(maps.Values(r.held))
	r.mu.Unlock()
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.links, l)
		close(l.wake)
		_ = conn.Close()
	}()

	go r.send(l)
	for {
		c, err := receive(conn)
		if err != nil {
			return err
		}
		if r.add(c, l) && r.Received != nil {
			r.Received(c)
		}
	}
}

func (r *Ring) send(l *link) {
	for open := true; open; _, open = <-l.wake {
		for {
			r.mu.Lock()
			if len(l.outbox) == 0 {
				r.mu.Unlock()
				break
			}
			c := l.outbox[0]
			r.mu.Unlock()
			// Either the connection has ended, or the other side has gone, which the receiver finds too.
			_ = c.writeTo(l.conn, nil)
			r.mu.Lock()
			l.outbox = l.outbox[1:]
			r.mu.Unlock()
		}
	}
}

// writeTo pins each file in turn, so that prune cannot free its number before the message is out.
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
