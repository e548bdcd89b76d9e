package peer

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/peercert"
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
	r := &request{path: pathPiece, name: name, index: index}
	err = c.ask(ctx, r, func(l *link) error {
		var hasher blob.Hasher
		trailer, err := l.do(ctx, r, func(body io.Reader) (err error) {
			got.Length, err = c.receive(w, &hasher, body, want.Length)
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

// receive writes and hashes a body of at most limit bytes.
func (c *Client) receive(w io.Writer, hasher *blob.Hasher, body io.Reader, limit int64) (received int64, err error) {
	followed := func() bool { return c.Offer != nil && c.Offer.Followed() }
	_ = blob.ReadBlocks(body, followed, func(block []byte) error { // The link keeps a failure of the connection.
		c.Received(int64(len(block)))
		if received += int64(len(block)); received > limit {
			err = errDamaged
			return err
		}
		c.Meter.Move(stage.Peer, stage.Hashing)
		_, _ = hasher.Write(block)
		c.Meter.Leave(stage.Hashing) // The writer has a stage of its own.
		defer c.Meter.Enter(stage.Peer)
		return c.limiter.Local(func() error {
			_, err = w.Write(block)
			return err
		})
	})
	return received, err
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

// maxManifest holds a million files whose paths are two thousand letters.
const maxManifest = 2 << 30

// trust is what a Client checks pieces against. A peer's own word is never enough.
type trust struct {
	// manifest is the one that the controller has recorded, once a peer has sent it. loading is held meanwhile.
	manifest atomic.Pointer[blob.Index]
	loading  sync.Mutex
	verifier peercert.Verifier
	// signed is set once a piece has been trusted for its signature.
	signed atomic.Bool
}

// trustedPiece returns a piece's hash from the manifest, or from a trailer that has a valid signature.
func (c *Client) trustedPiece(ctx context.Context, l *link, r *request, trailer http.Header) (blob.Piece, error) {
	piece := c.fromManifest(r.name, r.index)
	if piece.Complete() {
		return piece, nil
	}
	authority := c.node.identity.Load().authority
	if json.Unmarshal([]byte(trailer.Get(trailerPiece)), &piece) == nil &&
		c.trust.verifier.Verify(authority, c.Request.Key, statement(r.name, r.index, piece), piece.Signature) {
		c.trust.signed.Store(true)
		return piece, nil
	}
	// A peer that has no signature has the manifest: it is whole, or checks its own pieces against one.
	err := c.loadManifest(ctx, l)
	if piece = c.fromManifest(r.name, r.index); err == nil && !piece.Complete() {
		err = errUnsigned
	}
	return piece, err
}

func (c *Client) fromManifest(name string, index int) (piece blob.Piece) {
	if loaded := c.trust.manifest.Load(); loaded != nil {
		piece, _ = loaded.Piece(name, index)
	}
	return piece
}

// FetchManifest saves the entry's recorded manifest in MetaDir. It returns ErrNoPeers if no peer sends it.
func (c *Client) FetchManifest(ctx context.Context) error {
	return c.ask(ctx, &request{}, func(l *link) error { return c.loadManifest(ctx, l) })
}

func (c *Client) loadManifest(ctx context.Context, l *link) error {
	c.trust.loading.Lock()
	defer c.trust.loading.Unlock()
	if c.trust.manifest.Load() != nil {
		return nil
	}
	if c.ManifestDigest() == "" {
		return errUnsigned
	}
	_, err := l.do(ctx, &request{path: pathMeta, name: manifest.File}, func(body io.Reader) error {
		err := manifest.Receive(c.MetaDir, io.LimitReader(body, maxManifest), c.ManifestDigest())
		if errors.Is(err, manifest.ErrMismatch) {
			return errDamaged
		}
		return err
	})
	if err != nil {
		return err
	}
	index, err := manifest.Load(c.MetaDir)
	if err != nil {
		return localError{err}
	}
	c.trust.manifest.Store(index)
	return nil
}

// ManifestDigest returns the digest of the entry's recorded manifest, or "" if the controller knows of none.
func (c *Client) ManifestDigest() string { return c.assignment.Load().ManifestDigest }

// Contradicts reports whether pieces that were trusted for their signatures have made another entry than the recorded one.
// resumed is whether an earlier try may have left such pieces.
func (c *Client) Contradicts(manifestDigest string, resumed bool) bool {
	return (resumed || c.trust.signed.Load()) && c.ManifestDigest() != "" && c.ManifestDigest() != manifestDigest
}
