package peer

import (
	"context"
	"errors"
	"io"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
)

// PieceWriter takes a piece's bytes.
type PieceWriter interface {
	io.Writer
	// Reset drops what was written, because the peer failed.
	Reset()
}

// Piece writes a piece of a blob, from one peer after another until its bytes match a hash that can be trusted.
// That is the one in want, if the caller knows it. Otherwise it is the manifest's, or one that has a valid signature.
// For the index blob.Whole there are no bytes. It returns ErrNoPeers if no peer has the piece.
func (c *Client) Piece(ctx context.Context, name string, index int, want blob.Piece, w PieceWriter) (got blob.Piece, err error) {
	if whole := c.fromManifest(name, index); index == blob.Whole && whole.Complete() {
		return whole, nil
	}
	if err := c.slots.Acquire(ctx, 1); err != nil {
		return got, context.Cause(ctx)
	}
	defer c.slots.Release(1)
	r := &request{path: pathPiece, name: name, index: index}
	err = c.ask(ctx, r, func(l *link) error {
		var hasher blob.Hasher
		trailer, err := l.do(ctx, r, func(body io.Reader) (err error) {
			got.Length, err = copyInBlocks(io.MultiWriter(w, &hasher), body, want.Length, c.Received)
			return err
		})
		got.Hash = hasher.Sum()
		trusted := want
		if err == nil && !want.Complete() {
			trusted, err = c.trustedPiece(ctx, l, r, trailer)
		}
		matches := got.Hash == trusted.Hash && got.Length == trusted.Length && got.Length == want.Length
		if err == nil && index != blob.Whole && !matches {
			err = errDamaged
		}
		if err != nil {
			w.Reset()
		}
		got = trusted
		return err
	})
	return got, err
}

// copyInBlocks copies a body of at most limit bytes. Small writes would wake the nodes that follow us too often.
func copyInBlocks(w io.Writer, body io.Reader, limit int64, received func(int64)) (copied int64, _ error) {
	buffer := sendBuffers.Get().(*[sendBufferSize]byte)
	defer sendBuffers.Put(buffer)
	for {
		n, readErr := io.ReadFull(body, buffer[:])
		received(int64(n))
		if copied += int64(n); copied > limit {
			return copied, errDamaged
		}
		if _, err := w.Write(buffer[:n]); err != nil || readErr != nil {
			return copied, err // The link keeps a failure of the connection.
		}
	}
}

// Listing returns the entry's listing with no help from the source, or ErrNoPeers. The caller closes it.
func (c *Client) Listing(ctx context.Context, dir *spill.Dir) (files *listing.Listing, err error) {
	assignment := c.assignment.Load()
	if assignment.Blob != nil {
		return listing.Write(nil, listing.Of(*assignment.Blob))
	}
	r := &request{path: pathMeta, name: ListingFile}
	err = c.ask(ctx, r, func(l *link) error {
		files.Close()
		_, err := l.do(ctx, r, func(body io.Reader) (err error) {
			files, err = listing.Receive(dir, body, assignment.ListingDigest)
			if errors.Is(err, listing.ErrWrongDigest) {
				return errDamaged
			}
			return err
		})
		return err
	})
	return files, err
}
