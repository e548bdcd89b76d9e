package download

import (
	"cmp"
	"slices"
)

// wholeBlob is the index under which the summary is awaited.
const wholeBlob = -1

// Progress is how far one piece is.
type Progress struct {
	// Bytes is how many are in the file, from the piece's start.
	Bytes int64
	// Hash is zero until they all are.
	Hash Hash
	// Final says that the download has ended well.
	Final bool
	// Try changes when the bytes so far are void.
	Try int
}

// Piece returns the progress of a piece of a whole blob, or false if it has no such piece.
func (r Result) Piece(index int) (Progress, bool) {
	if index < 0 || index >= len(r.Pieces) {
		return Progress{}, false
	}
	return Progress{Bytes: min(PieceSize, r.Size-int64(index)*PieceSize), Hash: r.Pieces[index], Final: true}, true
}

// Piece returns how far a piece is, and a channel that closes when that changes. It returns false if the piece will never come.
func (d *Download) Piece(index int) (progress Progress, changed <-chan struct{}, ok bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	progress, ok = Result{Size: d.size, Pieces: d.pieces}.Piece(index)
	progress.Final, progress.Try = d.ended, d.restarts+d.voided[index]
	if d.ended {
		return progress, nil, ok && d.err == nil
	}
	if index < 0 || d.Blob.Size >= 0 && index >= pieceCount(d.Blob.Size) {
		return progress, nil, false
	}
	if progress.Hash == (Hash{}) {
		progress.Bytes, progress.Hash = d.arriving(int64(index) * PieceSize)
	}
	// A small blob's end is a moment away. Waiting for it spares the other node a request for the summary.
	if d.Blob.Size >= 0 && d.Blob.Size <= oneRequest {
		progress.Hash = Hash{}
	}
	return progress, d.watch(index), true
}

// arriving describes the piece at an offset, which is not finished.
func (d *Download) arriving(offset int64) (bytes int64, hash Hash) {
	at, found := slices.BinarySearchFunc(d.spans, offset, func(s *span, offset int64) int { return cmp.Compare(s.start, offset) })
	if !found {
		at--
	}
	if at < 0 {
		return 0, Hash{}
	}
	s := d.spans[at]
	if within := (offset - s.start) / PieceSize; within < int64(len(s.hashed)) {
		hash = s.hashed[within]
	}
	return min(max(s.pos+s.loose-offset, 0), PieceSize), hash
}

// Summary returns the blob's once that is known, and until then a channel to wait for. It returns neither if the download has failed.
func (d *Download) Summary() (*Summary, <-chan struct{}) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.err != nil:
		return nil, nil
	case d.expected != nil:
		return d.expected, nil
	case d.ended:
		return new(Result{Size: d.size, Pieces: d.pieces}.Summary()), nil
	}
	return nil, d.watch(wholeBlob)
}

// watch and wake need the mutex. Each piece has its own channel, so that a write wakes only those who wait for its bytes.
func (d *Download) watch(index int) <-chan struct{} {
	if d.watched == nil {
		d.watched = map[int]chan struct{}{}
	}
	if d.watched[index] == nil {
		d.watched[index] = make(chan struct{})
	}
	return d.watched[index]
}

func (d *Download) wake(index int) {
	if changed := d.watched[index]; changed != nil {
		close(changed)
		delete(d.watched, index)
	}
}
