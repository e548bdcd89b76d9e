package keeper

import (
	"context"
	"crypto/rand"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/go-logr/logr"
)

const (
	socketName    = "keeper.sock"
	pruneInterval = 5 * time.Second
	retryInterval = 100 * time.Millisecond
	// handOverPatience is how long a keeper that was told to stop waits for a successor.
	handOverPatience = 20 * time.Second
)

func dial(dir string) (*net.UnixConn, error) {
	return net.DialUnix("unixpacket", nil, &net.UnixAddr{Name: filepath.Join(dir, socketName)})
}

// Join shares the ring with whichever keeper listens in dir, until ctx ends.
func (r *Ring) Join(ctx context.Context, dir string) {
	log := logr.FromContextOrDiscard(ctx)
	go r.keepPruning(ctx)
	for ctx.Err() == nil {
		if conn, err := dial(dir); err == nil {
			log.Info("Connected to the keeper")
			stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
			if err := r.exchange(conn); stop() {
				log.Info("Lost the keeper; on-demand mounts would not outlive this agent until it is back", "cause", err.Error())
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(retryInterval):
		}
	}
}

func (r *Ring) keepPruning(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pruneInterval):
			r.prune()
		}
	}
}

// Run is a node's keeper. It takes over from the one that listens in dir, if any, and after ctx ends hands over to the next.
func Run(ctx context.Context, dir string) error {
	ring := &Ring{}
	if predecessor, err := dial(dir); err == nil {
		go func() { _ = ring.exchange(predecessor) }() // ends when that one does
	}
	listener, ours, err := listen(dir)
	if err != nil {
		return err
	}
	defer listener.Close()
	failed := make(chan error, 1)
	go func() {
		for {
			conn, err := listener.AcceptUnix()
			if err != nil {
				failed <- err
				return
			}
			go func() { _ = ring.exchange(conn) }() // it ends when the other side dies, which is what a keeper is for
		}
	}()
	go ring.keepPruning(ctx)
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	for deadline := time.Now().Add(handOverPatience); time.Now().Before(deadline); {
		current, err := os.Lstat(filepath.Join(dir, socketName))
		succeeded := err == nil && !os.SameFile(ours, current)
		time.Sleep(retryInterval) // A successor dials before it replaces the socket. This lets it be accepted.
		ring.prune()
		if empty, sent := ring.progress(); empty || succeeded && sent {
			break
		}
	}
	return nil
}

// listen replaces the socket in one step, so that an agent always finds a keeper.
func listen(dir string) (*net.UnixListener, os.FileInfo, error) {
	if err := os.Chmod(dir, 0o700); err != nil {
		return nil, nil, err
	}
	draft := filepath.Join(dir, rand.Text()[:8])
	listener, err := net.ListenUnix("unixpacket", &net.UnixAddr{Name: draft})
	if err != nil {
		return nil, nil, err
	}
	info, err := os.Lstat(draft)
	if err == nil {
		err = os.Rename(draft, filepath.Join(dir, socketName))
	}
	if err != nil {
		_ = listener.Close()
	}
	return listener, info, err
}

// progress reports whether the ring holds nothing, and whether all that it holds has gone out to other processes.
func (r *Ring) progress() (empty, sent bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	sent = len(r.links) > 0
	for l := range r.links {
		sent = sent && len(l.outbox) == 0
	}
	return len(r.held) == 0, sent
}
