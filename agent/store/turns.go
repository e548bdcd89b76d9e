package store

import (
	"context"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	// Of the turns that all fills share, only some may go to large ones, so that small ones never queue behind them.
	maxFills, maxLargeFills = 8, 6
	largeFill               = 64 << 20
)

func takeTurn(ctx context.Context, turns chan<- struct{}) bool {
	select {
	case turns <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// ownTurnLocked returns the one turn that a scope has to itself, so that no tenant's stalled source stops another's fills.
func (s *Store) ownTurnLocked(scope string) chan struct{} {
	for f := range s.fills {
		if f.scope == scope {
			return f.ownTurn
		}
	}
	return make(chan struct{}, 1)
}

// awaitTurn waits until a fill may run, or is cancelled. Either way the caller must give back the turns that it returns.
func (s *Store) awaitTurn(f *fill) (taken []chan struct{}) {
	shared := []chan struct{}{s.fillTurns}
	if f.describes.EagerSize() >= largeFill || f.describes.ManyFiles || f.describes.Size == content.UnknownSize {
		shared = []chan struct{}{s.largeFillTurns, s.fillTurns}
	}
	for _, turns := range shared {
		select {
		case turns <- struct{}{}:
			taken = append(taken, turns)
		case f.ownTurn <- struct{}{}:
			giveBack(taken)
			return []chan struct{}{f.ownTurn}
		case <-f.ctx.Done():
			return taken
		}
	}
	return taken
}

func giveBack(taken []chan struct{}) {
	for _, turns := range taken {
		<-turns
	}
}
