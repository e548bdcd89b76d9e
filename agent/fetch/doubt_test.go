package fetch

import (
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// flaky is a holder that gives any piece, and is always in doubt.
type flaky struct{ download.Peers }

func (flaky) Doubt() error { return errors.New("it hung up") }
func (flaky) Forgive()     {}
func (flaky) Empty() bool  { return false }
func (flaky) Piece(context.Context, content.Blob, int, int64, func(io.Reader) (download.Hash, error)) (bool, error) {
	return true, nil
}

func TestOnlyANewPieceRenewsTheWait(t *testing.T) {
	const newPieces = 100
	for reason, beats := range map[fault.Reason]int{fault.SourceChanged: restartBeats, fault.SourceUnavailable: retryBeats} {
		synctest.Test(t, func(t *testing.T) {
			refusal, tries := fault.New(reason, "no"), 0
			err := outlastDoubt(t.Context(), flaky{}, time.Second, refusal, func(peers download.Peers, _ source.Opener) error {
				if tries++; tries > 10*newPieces {
					return errors.New("it goes on for ever")
				}
				_, err := peers.Piece(t.Context(), content.Blob{}, min(tries, newPieces), 1, nil)
				return errors.Join(err, refusal)
			})
			assert.Equal(t, reason, fault.ReasonOf(err))
			assert.Equal(t, newPieces+beats, tries)
		})
	}
}
