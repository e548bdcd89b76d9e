package hdfs

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/colinmarc/hdfs/v2"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source/hadoop"
)

const (
	// responseTimeout is how long a NameNode or KMS that has answered before may keep us waiting.
	responseTimeout = 30 * time.Second
	// maxResponseBytes is the default of ipc.maximum.response.length.
	maxResponseBytes  = 128 << 20
	malformedResponse = "the cluster sent a malformed answer: check that the URI names a NameNode's RPC port"
)

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// session is a client on one connection to one NameNode. It never reconnects, because package hadoop does the failover.
type session struct {
	nameNode string
	conn     *nameNodeConn
	client   *hdfs.Client
}

// call runs do on a session that it has to itself, so that cancelling can close the connection.
// Errors of the library become faults about path.
func (p *protocol) call(
	ctx context.Context, nameNode, path string, dialDataNode dialFunc, do func(*hdfs.Client) error,
) error {
	s, err := p.pool.acquire(ctx, nameNode)
	if err != nil {
		return err
	}
	if s == nil {
		if s, err = p.dial(ctx, nameNode); err != nil {
			p.pool.release(nil)
			return err
		}
	}
	stopClosing := context.AfterFunc(ctx, s.close)
	err = p.run(ctx, s, dialDataNode, do)
	cancelled := !stopClosing()
	switch broken := s.conn.failure.Load(); {
	case cancelled:
		err = ctx.Err()
	case err != nil && broken != nil:
		err = *broken
	case err != nil:
		err = p.explain(err, nameNode, path)
	}
	if reason := fault.ReasonOf(err); cancelled || s.client == nil || reason == fault.SourceUnavailable {
		s.close()
		s = nil
		if reason == fault.SourceUnavailable {
			p.pool.dropIdle(nameNode) // What broke this connection has likely broken those.
		}
	}
	p.pool.release(s)
	return err
}

func (p *protocol) dial(ctx context.Context, nameNode string) (*session, error) {
	conn, err := p.network.DialContext(ctx, "tcp", nameNode)
	if err != nil {
		return nil, unreachableError(nameNode, err)
	}
	checked := &nameNodeConn{Conn: conn, address: nameNode, buffered: bufio.NewReader(conn)}
	return &session{nameNode: nameNode, conn: checked}, nil
}

func unreachableError(nameNode string, err error) error {
	if known, ok := errors.AsType[*fault.Error](err); ok {
		return known
	}
	return fault.New(fault.SourceUnavailable, "cannot reach the NameNode %s (%w): check the address and that it is up; "+
		"a name service needs its hdfs-site.xml in the item's Secret", nameNode, err)
}

func (p *protocol) run(ctx context.Context, s *session, dialDataNode dialFunc, do func(*hdfs.Client) error) (err error) {
	defer hadoop.Recover(&err, fault.SourceUnavailable, malformedResponse)
	if s.client == nil {
		if s.client, err = p.handshake(ctx, s); err != nil {
			return err
		}
	}
	if dialDataNode == nil {
		dialDataNode = refuseDial // The library would take nil for an unguarded dialer.
	}
	ctx, cancel := context.WithTimeout(ctx, responseTimeout)
	defer cancel()
	kms := *p.kms
	kms.Transport = kmsTransport{ctx: ctx, next: kms.Transport}
	return do(cloneClient(s.client, dialDataNode, &kms))
}

func refuseDial(context.Context, string, string) (net.Conn, error) { return nil, net.ErrClosed }

func (p *protocol) handshake(ctx context.Context, s *session) (client *hdfs.Client, err error) {
	options := p.options
	options.Addresses = []string{s.nameNode}
	var dialled atomic.Bool
	options.NamenodeDialFunc = func(context.Context, string, string) (net.Conn, error) {
		if dialled.Swap(true) {
			return nil, net.ErrClosed
		}
		return s.conn, nil
	}
	if kerberos := p.cluster.Kerberos; kerberos != nil {
		host, _, _ := net.SplitHostPort(s.nameNode) // It has been dialled, so it is well formed.
		service := p.cluster.Site.Get(principalProperty)
		options.KerberosClient, options.KerberosServicePrincipleName, err = kerberos.Client(ctx, service, host)
		if err != nil {
			return nil, err
		}
	}
	if client, err = hdfs.NewClient(options); err != nil {
		return nil, err
	}
	// The connection ignores Close, so this only ends the goroutine that renews write leases every
	// second. A reader has none, and a panic there could not be caught.
	_ = client.Close()
	_, err = client.ServerDefaults() // Cached now, for every clone.
	if err != nil {
		return nil, err
	}
	return client, nil
}

func (s *session) close() { _ = s.conn.Conn.Close() }

// nameNodeConn keeps the cause of a failure, which the library reduces to text, and checks
// each response's length before the library allocates it.
type nameNodeConn struct {
	net.Conn
	address  string
	buffered *bufio.Reader
	// left is what remains of the current response.
	left             int
	gotFirstResponse bool
	failure          atomic.Pointer[error]
}

func (c *nameNodeConn) Read(p []byte) (int, error) {
	if c.left == 0 {
		if err := c.startResponse(); err != nil {
			return 0, c.fail(err)
		}
	}
	n, err := c.buffered.Read(p[:min(len(p), c.left)])
	c.left -= n
	return n, c.fail(err)
}

func (c *nameNodeConn) startResponse() error {
	const prefix = 4
	header, err := c.buffered.Peek(prefix)
	if err != nil {
		return err
	}
	size := binary.BigEndian.Uint32(header)
	if size > maxResponseBytes {
		return fault.New(fault.SourceUnavailable, "%s does not speak Hadoop's RPC: "+
			"name the NameNode's RPC port, often 8020, or use a webhdfs:// URI for its HTTP port", c.address)
	}
	c.left = prefix + int(size)
	if !c.gotFirstResponse {
		c.gotFirstResponse = true
		// This refusal answers no call, so the library would report only a wrong sequence number.
		first, _ := c.buffered.Peek(min(c.left, c.buffered.Size()))
		if bytes.Contains(first, []byte("SIMPLE authentication is not enabled")) {
			return hadoop.NeedsKerberos()
		}
	}
	return nil
}

func (c *nameNodeConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if !c.gotFirstResponse && (errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET)) {
		// A server that refuses the handshake says why, and hangs up without waiting for the rest.
		if cause := c.startResponse(); cause != nil {
			err = cause
		}
	}
	return n, c.fail(err)
}

func (c *nameNodeConn) SetReadDeadline(t time.Time) error { return c.fail(c.Conn.SetReadDeadline(t)) }

// Close does nothing: the session closes the connection.
func (c *nameNodeConn) Close() error { return nil }

func (c *nameNodeConn) fail(err error) error {
	if err == nil {
		return nil
	}
	failure := unreachableError(c.address, err)
	c.failure.CompareAndSwap(nil, &failure)
	return failure
}
