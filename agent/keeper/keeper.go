package keeper

import (
	"context"
	"crypto/rand"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/go-logr/logr"

	"github.com/jobcache/jobcache/internal/clock"
)

const (
	socketName    = "keeper.sock"
	pruneInterval = 5 * time.Second
	retryInterval = 100 * time.Millisecond
	// handOverTimeout is how long a keeper that was told to stop waits for the next keeper.
	handOverTimeout = 20 * time.Second
)

func dial(dir string) (*net.UnixConn, error) {
	return net.DialUnix("unixpacket", nil, &net.UnixAddr{Name: filepath.Join(dir, socketName)})
}

// Join shares the connections with whichever keeper listens in dir, until ctx ends.
func (s *FDStore) Join(ctx context.Context, dir string) {
	log := logr.FromContextOrDiscard(ctx)
	go s.prunePeriodically(ctx)
	for pause := time.Duration(0); clock.Sleep(ctx, pause) == nil; pause = retryInterval {
		conn, err := dial(dir)
		if err != nil {
			continue
		}
		log.Info("Connected to the keeper")
		stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
		err = s.exchange(conn)
		if stop() {
			log.Info("Lost the keeper. Until it is back, on-demand mounts end if this agent does", "cause", err.Error())
		}
	}
}

func (s *FDStore) prunePeriodically(ctx context.Context) {
	for clock.Sleep(ctx, pruneInterval) == nil {
		s.prune()
	}
}

// Run is a node's keeper. It first gets the connections of the keeper that listens in dir, if there is one.
// After ctx ends, it waits until it has sent its connections to the next keeper.
func Run(ctx context.Context, dir string) error {
	fds := &FDStore{}
	if predecessor, err := dial(dir); err == nil {
		go func() { _ = fds.exchange(predecessor) }() // This ends when that keeper exits.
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
			go func() { _ = fds.exchange(conn) }() // This ends when the other process exits, which is no error.
		}
	}()
	go fds.prunePeriodically(ctx)
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	for deadline := time.Now().Add(handOverTimeout); time.Now().Before(deadline); {
		current, err := os.Lstat(filepath.Join(dir, socketName))
		replaced := err == nil && !os.SameFile(ours, current)
		time.Sleep(retryInterval) // The next keeper dials before it replaces the socket. This gives time to accept it.
		fds.prune()
		if empty, sent := fds.progress(); empty || replaced && sent {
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

// progress reports whether the store is empty, and whether all that it holds has been sent to other processes.
func (s *FDStore) progress() (empty, sent bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.held) == 0, len(s.sockets) > 0 && s.sending.Load() == 0
}
