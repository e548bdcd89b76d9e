package download

import (
	"context"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/internal/clock"
)

const (
	// One in inOrderTurn requests is for the next missing piece, whatever readers want, since other nodes may wait for it.
	inOrderTurn = 8
	// The origin is asked at most this often whether it still has the version. Nodes that follow peers may be many.
	confirmInterval, followerConfirmInterval = 50 * time.Millisecond, 500 * time.Millisecond
)

// readers is what a Transfer knows of those who read its file before it is whole.
type readers struct {
	mu sync.Mutex
	// wanted has a piece for each reader that waits.
	wanted []int
	turns  int
	// checked has the complete pieces that are known to be of the pinned version.
	checked map[int]bool

	// confirming is a lock for which a caller can stop waiting. It guards confirmed and unconfirmable.
	confirming    chan struct{}
	confirmed     time.Time
	unconfirmable bool
}

// Await waits until a range of the file may be read, and has it downloaded first. It returns false if ctx or the
// download ends before that. The range is then readable once the caller of Start has verified the whole.
func (t *Transfer) Await(ctx context.Context, offset, length int64) bool {
	for index := int(offset / blob.PieceSize); index < blob.PieceCount(offset+length); index++ {
		if !t.readers.isChecked(index) && !t.awaitPiece(ctx, index) {
			return false
		}
	}
	return true
}

func (t *Transfer) awaitPiece(ctx context.Context, index int) bool {
	defer t.Want(index)()
	for !t.readers.isChecked(index) {
		piece, changed := t.Pieces.Piece(index)
		if piece.Complete() && (t.readers.isChecked(index) || t.confirm(ctx, index)) {
			return true
		}
		select {
		case <-changed: // It is nil for a complete piece.
		case <-t.ctx.Done():
			return false
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// Want has a piece downloaded before others, until done is called.
func (t *Transfer) Want(index int) (done func()) {
	r := &t.readers
	r.mu.Lock()
	defer r.mu.Unlock()
	r.wanted = append(r.wanted, index)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		at := slices.Index(r.wanted, index)
		r.wanted = slices.Delete(r.wanted, at, at+1)
	}
}

// confirm reports whether a complete piece is of the pinned version. A web server goes on sending a file that is
// overwritten in place, and peers pass pieces on as they come, so only a later request to the origin shows that.
func (t *Transfer) confirm(ctx context.Context, index int) bool {
	if t.Checksummed || t.Blob.Version == "" || !Resumable(t.Blob.Size) {
		return false
	}
	r := &t.readers
	select {
	case r.confirming <- struct{}{}:
		defer func() { <-r.confirming }()
	case <-t.ctx.Done():
		return false
	case <-ctx.Done():
		return false
	}
	interval := followerConfirmInterval
	if t.atOrigin.Load() {
		interval = confirmInterval
	}
	if r.isChecked(index) || r.unconfirmable || clock.Sleep(t.ctx, interval-time.Since(r.confirmed)) != nil {
		return r.isChecked(index)
	}
	r.confirmed = time.Now()
	missing := t.Pieces.Missing(t.Blob.Size)
	request := origin.Request{Blob: t.Blob, Length: 1, Urgent: func() bool { return true }}
	if r.unconfirmable = t.Origin.Read(t.ctx, request, io.Discard) != nil; r.unconfirmable {
		return false
	}
	for piece := range blob.PieceCount(t.Blob.Size) {
		if len(missing) > 0 && missing[0] == piece {
			missing = missing[1:]
		} else {
			r.setChecked(piece)
		}
	}
	return r.isChecked(index)
}

func (r *readers) isChecked(index int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.checked[index]
}

func (r *readers) setChecked(index int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.checked == nil {
		r.checked = map[int]bool{}
	}
	r.checked[index] = true
}

// waiting reports whether any reader waits.
func (r *readers) waiting() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.wanted) > 0
}

// next returns the position in missing, which is sorted, of the piece to request next. That is the nearest at or after
// one that a reader waits for, if it is less than window pieces away. distance is -1 if there is no such piece.
func (r *readers) next(missing []int, window int) (at, distance int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	distance = window
	for _, wanted := range r.wanted {
		if i, _ := slices.BinarySearch(missing, wanted); i < len(missing) && missing[i]-wanted < distance {
			at, distance = i, missing[i]-wanted
		}
	}
	if r.turns++; distance == window || distance > 0 && r.turns%inOrderTurn == 0 {
		return 0, -1
	}
	return at, distance
}

// without returns missing without count pieces from a position on. From its start, that copies nothing.
func without(missing []int, at, count int) []int {
	copy(missing[count:], missing[:at])
	return missing[count:]
}
