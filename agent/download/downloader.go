package download

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/diskio"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// Peers is a peer.Client.
type Peers interface {
	Acquire(ctx context.Context, urgent func() bool) error
	Release()
	Piece(ctx context.Context, name string, index int, want blob.Piece, w peer.PieceWriter) (blob.Piece, error)
	ManifestDigest() string
	Exhausted() bool
	TransientError() error
	ResetExcluded()
}

// Downloader gets the blobs of one entry. It is safe for concurrent use.
type Downloader struct {
	Origin *origin.Origin
	// Peers is nil if they are turned off.
	Peers Peers
	// Disks is needed for Durable requests.
	Disks *diskio.Disks
	// Meter and CPU may be nil.
	Meter *stage.Meter
	CPU   *budget.CPU

	// progressed is set by each new piece from a peer.
	progressed atomic.Bool
	// retrying is held while peers are waited for, and guards waitingSince.
	retrying     sync.Mutex
	waitingSince time.Time
}

// When the origin will not give the bytes, nodes that may hold them are waited for this long after the last progress.
const (
	// restartWindow applies if giving up may move a service. An agent's pod is replaced within it.
	restartWindow = time.Minute
	// shortWindow applies if the pod will only try again.
	shortWindow       = 15 * time.Second
	peerRetryInterval = time.Second
)

// Try gets something from peers and, if they return peer.ErrNoPeers, from the origin.
//
// The origin's refusal can move a service to other bytes. So that the passing trouble of a peer or of the controller
// does not cause that, Try then goes back to the peers for as long as one of them may hold the entry.
func (d *Downloader) Try(ctx context.Context, fromPeers, fromOrigin func() error) error {
	if d.Peers == nil {
		return fromOrigin()
	}
	var refusal error
	for {
		if !d.Peers.Exhausted() {
			err := fromPeers()
			if err == nil {
				d.progressed.Store(true)
			}
			if !errors.Is(err, peer.ErrNoPeers) {
				return err
			}
		}
		if refusal == nil {
			if refusal = fromOrigin(); !fault.Is(refusal, fault.AsksPeers) {
				return refusal
			}
		}
		if err := d.retryPeers(ctx, refusal); err != nil {
			return err
		}
	}
}

// retryPeers returns nil once there is a peer to ask again, and otherwise the error that the pod is to be told.
func (d *Downloader) retryPeers(ctx context.Context, refusal error) error {
	d.retrying.Lock()
	defer d.retrying.Unlock()
	if d.progressed.Swap(false) || d.waitingSince.IsZero() {
		d.waitingSince = time.Now()
	}
	for d.Peers.Exhausted() {
		cause := d.Peers.TransientError()
		if cause == nil {
			return refusal
		}
		window, outcome := retryWindow(refusal, cause)
		if time.Since(d.waitingSince) >= window {
			return outcome
		}
		if clock.Sleep(ctx, peerRetryInterval) != nil {
			return refusal
		}
		d.Peers.ResetExcluded()
	}
	return nil
}

// retryWindow returns how long to keep trying peers after the origin has refused, and the error after that.
func retryWindow(refusal, cause error) (window time.Duration, outcome error) {
	window, outcome = restartWindow, fmt.Errorf("%w; %s", refusal, cause.Error())
	if fault.Is(refusal, fault.Transient) {
		window = shortWindow
	} else if errors.Is(cause, peer.ErrPeerLookup) {
		window, outcome = shortWindow, fault.New(fault.ControllerUnavailable, "%w", outcome)
	}
	if brokerapi.Withdrawn(cause) {
		window = 0 // Only a try for another pod can get an answer.
	}
	return window, outcome
}

// Piece returns the bytes of a piece whose hash is known. pinned is nil for a file that the origin has only in an archive.
func (d *Downloader) Piece(ctx context.Context, name string, pinned *content.Blob, index int, want blob.Piece) ([]byte, error) {
	var data bytes.Buffer
	fromPeers := func() error {
		_, err := d.Peers.Piece(ctx, name, index, want, &data)
		return err
	}
	err := d.Try(ctx, fromPeers, func() error {
		if pinned == nil {
			return errors.New("no peer has it, and the origin has it only in an archive")
		}
		var hasher blob.Hasher
		request := origin.Request{Blob: *pinned, Offset: int64(index) * blob.PieceSize, Length: want.Length}
		err := d.Origin.Read(ctx, request, io.MultiWriter(&data, &hasher))
		if err == nil && hasher.Sum() != want.Hash {
			err = source.Changed("it has other bytes under the same version")
		}
		if err != nil {
			data.Reset()
		}
		return err
	})
	return data.Bytes(), err
}
