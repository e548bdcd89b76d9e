package blob

import (
	"cmp"
	"errors"
	"io"
	"time"

	"github.com/jobcache/jobcache/agent/stage"
)

// PieceWriter writes one piece from its start. Peers can read the bytes at once, and readers after Blob.Set.
type PieceWriter struct {
	Blob    *Blob
	Index   int
	written int64
}

func (w *PieceWriter) Write(data []byte) (int, error) {
	n, err := w.Blob.WriteAt(data, int64(w.Index)*PieceSize+w.written)
	w.written += int64(n)
	w.Blob.update(w.Index, func(p *Piece) { p.Length = w.written })
	return n, err
}

// WriteAt is for a piece that comes in several parts at once. Nobody sees its bytes before SetFromFile.
func (b *Blob) WriteAt(data []byte, offset int64) (int, error) {
	b.Meter.Enter(stage.Writing)
	defer b.Meter.Leave(stage.Writing)
	b.yield(b.Meter, stage.Writing)
	return b.Output.WriteAt(data, offset)
}

// SetFromFile hashes a piece whose bytes are all in the file, and marks it as complete.
func (b *Blob) SetFromFile(index int, length int64) error {
	var hasher Hasher
	b.Meter.Enter(stage.Hashing)
	n, err := Copy(&hasher, io.NewSectionReader(b.File, int64(index)*PieceSize, length))
	b.Meter.Leave(stage.Hashing)
	if err != nil || n < length {
		return cmp.Or(err, io.ErrUnexpectedEOF)
	}
	return b.Set(index, Piece{Length: length, Hash: hasher.Sum()})
}

// yield sleeps if other programs need the CPU. The meter has the caller in a stage.
func (b *Blob) yield(meter *stage.Meter, in stage.Stage) {
	if pause := b.CPU.Pause(); pause > 0 {
		meter.Move(in, stage.Yielding)
		time.Sleep(pause)
		meter.Move(stage.Yielding, in)
	}
}

// Reset drops what was written.
func (w *PieceWriter) Reset() {
	if w.written > 0 {
		w.written = 0
		w.Blob.discard(w.Index)
	}
}

// Writer writes and hashes consecutive pieces. A piece is complete once the next begins, and the last after Close.
// It passes over pieces that were complete already, since a reader may have seen those.
type Writer struct {
	piece  PieceWriter
	hasher Hasher
	// taken is how many bytes of the current piece have come, and skip whether they are being passed over.
	taken int64
	skip  bool
}

// NewWriter returns a Writer that starts at a piece.
func (b *Blob) NewWriter(index int) *Writer {
	return &Writer{piece: PieceWriter{Blob: b, Index: index}}
}

func (w *Writer) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		if w.taken == PieceSize {
			if err := w.Close(); err != nil {
				return 0, err
			}
			*w = *w.piece.Blob.NewWriter(w.piece.Index + 1)
		}
		if w.taken == 0 {
			state, _ := w.piece.Blob.Piece(w.piece.Index)
			w.skip = state.Complete()
			if !w.skip && state.Length > 0 {
				w.piece.Blob.discard(w.piece.Index)
			}
		}
		part := rest[:min(int64(len(rest)), PieceSize-w.taken)]
		if !w.skip {
			w.piece.Blob.Meter.Enter(stage.Hashing)
			_, _ = w.hasher.Write(part)
			w.piece.Blob.Meter.Leave(stage.Hashing)
			if _, err := w.piece.Write(part); err != nil {
				return 0, err
			}
		}
		w.taken, rest = w.taken+int64(len(part)), rest[len(part):]
	}
	return len(data), nil
}

// Close completes the last piece. Call it only if the source has confirmed all that was written.
func (w *Writer) Close() error {
	if w.skip || w.taken == 0 {
		return nil
	}
	return w.piece.Blob.Set(w.piece.Index, Piece{Length: w.taken, Hash: w.hasher.Sum()})
}

// Reader reads a blob in order while it is downloaded, and waits for the pieces that have yet to come.
// The bytes can be trusted only once it has returned io.EOF. A blob may have many readers, and never waits for them.
type Reader struct {
	Blob *Blob
	// Meter, if set, has the reader's worker in Stage, except while that waits for the download.
	Meter  *stage.Meter
	Stage  stage.Stage
	offset int64
}

// Wait is Blob.Wait.
func (r *Reader) Wait() (Hashes, error) {
	r.Meter.Move(r.Stage, stage.Idle)
	defer r.Meter.Move(stage.Idle, r.Stage)
	return r.Blob.Wait()
}

// ReadAt is for after Wait.
func (r *Reader) ReadAt(p []byte, offset int64) (int, error) {
	r.Blob.yield(r.Meter, r.Stage)
	return r.Blob.File.ReadAt(p, offset)
}

// Read returns the download's error as soon as there is one.
func (r *Reader) Read(p []byte) (int, error) {
	r.Blob.yield(r.Meter, r.Stage)
	index, within := int(r.offset/PieceSize), r.offset%PieceSize
	piece, changed := r.Blob.Piece(index)
	for ; changed != nil; piece, changed = r.Blob.Piece(index) {
		r.Meter.Move(r.Stage, stage.Idle)
		<-changed
		r.Meter.Move(stage.Idle, r.Stage)
	}
	if !piece.Complete() || within == piece.Length {
		_, err := r.Wait()
		return 0, cmp.Or(err, io.EOF)
	}
	n, err := r.Blob.File.ReadAt(p[:min(int64(len(p)), piece.Length-within)], r.offset)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF // Someone has cut the file short.
	}
	r.offset += int64(n)
	return n, err
}
