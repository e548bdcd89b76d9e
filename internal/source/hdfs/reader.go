package hdfs

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"time"

	"github.com/colinmarc/hdfs/v2"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hadoop"
)

// packetHeadBytes holds a packet's header and checksums, so that they take one system call.
// The data that follows is read straight into the caller's buffer.
const packetHeadBytes = 1024

// dataNodeTimeout leaves time for another replica within the 15 s that an on-demand read gives one try.
const dataNodeTimeout = 10 * time.Second

// reader reads one range from DataNodes. Closing it, or cancelling its context, closes its connection.
type reader struct {
	ctx     context.Context
	cancel  context.CancelFunc
	network *source.Network
	path    string
	file    *hdfs.FileReader
	// conn is the latest connection. The library reads from one DataNode at a time.
	conn *dataNodeConn
}

func newReader(ctx context.Context, network *source.Network, path string) *reader {
	ctx, cancel := context.WithCancel(ctx)
	return &reader{ctx: ctx, cancel: cancel, network: network, path: path}
}

func (r *reader) dial(_ context.Context, network, address string) (net.Conn, error) {
	if r.conn != nil {
		_ = r.conn.Close() // The library leaves a failed one open.
	}
	conn, err := r.network.DialContext(r.ctx, network, address)
	if err != nil {
		return nil, err
	}
	r.conn = &dataNodeConn{Conn: conn, stopClosing: context.AfterFunc(r.ctx, func() { _ = conn.Close() })}
	r.conn.buffered = bufio.NewReaderSize(deadlineReader{conn}, packetHeadBytes)
	return r.conn, nil
}

func (r *reader) Read(p []byte) (n int, err error) {
	defer hadoop.Recover(&err, fault.SourceUnavailable, "a DataNode sent a malformed answer: check the cluster")
	n, err = r.file.Read(p)
	if err == nil && r.conn != nil && r.conn.failure != nil {
		// The library hands over a packet that was cut short without verifying its checksums.
		// It will prefer another replica on the next try.
		n, err = 0, r.conn.failure
	}
	if err == nil {
		return n, nil
	}
	if known, ok := errors.AsType[*fault.Error](err); ok {
		return 0, fault.New(known.Reason, "cannot read the blocks of %q: %w", r.path, known)
	}
	return 0, fault.New(fault.SourceUnavailable, "no DataNode served %q (%.300s): "+
		"check that they can be reached from here, the file with hdfs fsck, "+
		"and dfs.client.use.datanode.hostname and %s in the Secret's hdfs-site.xml", r.path, err.Error(), protectionProperty)
}

func (r *reader) Close() error {
	r.cancel()
	return nil
}

type dataNodeConn struct {
	net.Conn
	buffered    *bufio.Reader
	stopClosing func() bool
	failure     error
}

func (c *dataNodeConn) Read(p []byte) (int, error) {
	n, err := c.buffered.Read(p)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF // The library would take it for the block's end, and dial again for ever.
	}
	if err != nil {
		c.failure = err
	}
	return n, err
}

func (c *dataNodeConn) Close() error {
	c.stopClosing()
	_ = c.Conn.Close() // The library closes twice, and would fail a read on the second error.
	return nil
}

// deadlineReader fails a read from a DataNode that has fallen silent, so that another replica is tried.
type deadlineReader struct{ net.Conn }

func (c deadlineReader) Read(p []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(dataNodeTimeout)); err != nil {
		return 0, err
	}
	return c.Conn.Read(p)
}
