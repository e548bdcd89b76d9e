// Package blob says which pieces of a blob this node has, with their hashes, and lets others wait for one.
// A blob is one object at a source: a file, one file of a directory, or an archive as it was published.
package blob

import (
	"io"
	"os"
	"sync"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/stage"
)

// Whole is the index of the Piece that stands for the whole blob. It has the blob's size, and Hashes.Sum.
const Whole = -1

// Piece is how far one piece has come.
type Piece struct {
	// Length is how many bytes are in the file, from the piece's start.
	Length int64
	// Hash is zero until the piece is complete.
	Hash Hash
	// Signature shows that a node which was sent to the origin has the same hash. It is set if a peer passed one on.
	Signature []byte
	// Discards counts the times that the bytes so far were dropped.
	Discards int
}

// Complete reports whether all bytes of the piece are in the file, and stay there.
func (p Piece) Complete() bool { return p.Hash != Hash{} }

// Blob is a file that is being downloaded. It is safe for concurrent use, with one writer for each piece.
type Blob struct {
	File *os.File
	// Output writes to File.
	Output io.WriterAt
	// Meter may be nil.
	Meter *stage.Meter
	// CPU, if set, pauses the blob's writers and readers.
	CPU *budget.CPU
	// Restartable is set if the download may begin again with other bytes. Readers then wait for its end.
	Restartable bool
	// Completed, if set, is called when a piece is complete. Its error ends the download.
	Completed func(index int, piece Piece) error

	mu     sync.Mutex
	pieces []Piece
	whole  Piece
	ended  bool
	err    error
	// changed is by piece, so that a write wakes only those who need its bytes.
	changed waiters
}

// waiters has a channel for each number that is waited for. Peers choose the numbers, so there is a limit to the
// channels, and numbers beyond it share them. One who is woken must look again at what it waits for.
type waiters map[int]chan struct{}

const maxChannels = 1024

func (w *waiters) channel(number int) <-chan struct{} {
	if *w == nil {
		*w = waiters{}
	}
	number %= maxChannels
	if (*w)[number] == nil {
		(*w)[number] = make(chan struct{})
	}
	return (*w)[number]
}

func (w waiters) wake(number int) {
	number %= maxChannels
	if channel := w[number]; channel != nil {
		close(channel)
		delete(w, number)
	}
}

func (w waiters) wakeAll() {
	for number := range w {
		w.wake(number)
	}
}

// Piece returns a piece's state, and a channel that closes when that may have changed. It is nil if it never will.
func (b *Blob) Piece(index int) (Piece, <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var piece Piece
	switch {
	case b.err != nil:
		return piece, nil
	case index == Whole:
		piece = b.whole
	case index >= 0 && index < len(b.pieces):
		piece = b.pieces[index]
	}
	if b.ended || piece.Complete() && !b.Restartable {
		return piece, nil
	}
	return piece, b.changed.channel(index)
}

// Missing returns the pieces that are not complete, among those of a blob of that size.
func (b *Blob) Missing(size int64) (indexes []int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for index := range PieceCount(size) {
		if index >= len(b.pieces) || !b.pieces[index].Complete() {
			indexes = append(indexes, index)
		}
	}
	return indexes
}

// update changes a piece, and wakes those who wait for it.
func (b *Blob) update(index int, change func(*Piece)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if index == Whole {
		change(&b.whole)
	} else {
		b.pieces = append(b.pieces, make([]Piece, max(index+1-len(b.pieces), 0))...)
		change(&b.pieces[index])
	}
	b.changed.wake(index)
}

// Set marks a piece as complete, once its bytes are in the file.
func (b *Blob) Set(index int, complete Piece) error {
	b.update(index, func(p *Piece) { p.Length, p.Hash, p.Signature = complete.Length, complete.Hash, complete.Signature })
	if index == Whole || b.Completed == nil {
		return nil
	}
	return b.Completed(index, complete)
}

// Restart drops all pieces of a Restartable blob.
func (b *Blob) Restart() {
	b.mu.Lock()
	count := len(b.pieces)
	b.mu.Unlock()
	for index := Whole; index < count; index++ {
		b.discard(index)
	}
}

func (b *Blob) discard(index int) {
	b.update(index, func(p *Piece) { *p = Piece{Discards: p.Discards + 1} })
}

// Hashes describes the complete pieces from the blob's start on.
func (b *Blob) Hashes() (hashes Hashes) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, piece := range b.pieces {
		if !piece.Complete() {
			break
		}
		hashes.Size, hashes.Pieces = hashes.Size+piece.Length, append(hashes.Pieces, piece.Hash)
	}
	return hashes
}

// End says how the download ended. Nothing may write to the blob afterwards.
func (b *Blob) End(err error) {
	hashes := b.Hashes()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ended, b.err = true, err
	b.whole.Length, b.whole.Hash = hashes.Size, hashes.Sum()
	b.changed.wakeAll()
}

// neverComes is an index whose channel closes only at the end of the download.
const neverComes = -2

// Wait blocks until the download has ended, and no longer touches the file.
func (b *Blob) Wait() (Hashes, error) {
	if _, ended := b.Piece(neverComes); ended != nil {
		<-ended
	}
	if b.err != nil {
		return Hashes{}, b.err
	}
	return b.Hashes(), nil
}
