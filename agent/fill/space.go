package fill

import (
	"sync"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
)

// ledger adds up what the parts of a fill take, as Staging wants a total.
type ledger struct {
	staging Staging
	mu      sync.Mutex
	total   int64
	inodes  int64
	// spare is the size of each file, by path, that goes if fits says that the total is too much.
	spare map[string]int64
	fits  func(bytes int64) bool
}

func (l *ledger) addSpare(path string, bytes int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.spare == nil {
		l.spare = map[string]int64{}
	}
	l.spare[path] = bytes
}

func (l *ledger) grow(bytes int64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for path, size := range l.spare {
		if l.fits(l.total + bytes) {
			break
		}
		if err := remove(path); err != nil {
			return err
		}
		l.total -= size
		delete(l.spare, path)
	}
	if err := l.staging.Reserve(l.total + bytes); err != nil {
		return err
	}
	l.total += bytes
	return nil
}

// growInodes is grow for inodes. A negative count gives back those that were deleted.
func (l *ledger) growInodes(count int64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inodes += count
	return l.staging.ReserveInodes(l.inodes)
}

// release makes bytes that were deleted available to grow.
func (l *ledger) release(bytes int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.total -= bytes
}

// bookkeeping estimates a blob's share of the receipts, and its journal.
func bookkeeping(blob content.Blob) int64 {
	const perBlob, perPiece = 192, 112
	return perBlob + int64(len(blob.Path)+len(blob.Version)+len(blob.Digest)) + perPiece*(max(blob.Size, 0)/download.PieceSize)
}
