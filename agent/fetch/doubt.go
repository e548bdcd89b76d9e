package fetch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// When the origin cannot help, peers are tried for so many beats after the last new piece.
const (
	// restartBeats is for when giving up may move a service. An agent's pod is replaced within it.
	restartBeats = 60
	// retryBeats is for when the pod will only try again.
	retryBeats = 15
)

// doubted is a peer.Group.
type doubted interface {
	download.Peers
	Doubt() error
	Forgive()
	Empty() bool
}

// outlastDoubt returns the outcome of a fetch whose first try ended with err.
// The origin's refusal can move a service to other bytes, so the passing trouble of a peer or a controller must not be what causes it.
func outlastDoubt(ctx context.Context, group doubted, beat time.Duration, err error, try func(download.Peers, source.Opener) error) error {
	peers := &tallied{Peers: group, pieces: map[pieceID]bool{}}
	for since := time.Now(); originRefuses(err) && group.Doubt() != nil; {
		if beats, outcome := verdict(err, group.Doubt()); time.Since(since) >= beats*beat {
			return outcome
		}
		if download.Sleep(ctx, beat) != nil {
			return err
		}
		before := len(peers.pieces)
		if group.Forgive(); !group.Empty() {
			err = try(peers, shut{err})
		}
		if len(peers.pieces) > before {
			since = time.Now()
		}
	}
	return err
}

func originRefuses(err error) bool {
	switch fault.ReasonOf(err) {
	case fault.SourceChanged, fault.SourceUnavailable, fault.NotFound, fault.AccessDenied, fault.AddressDenied, fault.SecretNotFound:
		return true
	}
	return false
}

// verdict says how long a doubt is borne, and what the pod is told after that.
func verdict(refusal, doubt error) (beats time.Duration, outcome error) {
	beats, outcome = restartBeats, fmt.Errorf("%w; %s", refusal, doubt.Error())
	if fault.ReasonOf(refusal) == fault.SourceUnavailable {
		beats = retryBeats
	} else if errors.Is(doubt, peer.ErrUntold) {
		beats, outcome = retryBeats, fault.New(fault.ControllerUnavailable, "%w; it will be tried again", outcome)
	}
	if reason := fault.ReasonOf(doubt); reason == brokerapi.ClaimEnded || reason == brokerapi.Superseded {
		beats = 0 // Only a try for another pod can get an answer.
	}
	return beats, outcome
}

// tallied notes which pieces have come. Counting bytes would let a peer that always fails at the same place be tried for ever.
type tallied struct {
	download.Peers
	mu     sync.Mutex
	pieces map[pieceID]bool
}

type pieceID struct {
	path, digest string
	index        int
}

func (t *tallied) Piece(ctx context.Context, blob content.Blob, index int, length int64, receive func(io.Reader) (download.Hash, error)) (bool, error) {
	final, err := t.Peers.Piece(ctx, blob, index, length, receive)
	if err == nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.pieces[pieceID{blob.Path, blob.Digest, index}] = true
	}
	return final, err
}
