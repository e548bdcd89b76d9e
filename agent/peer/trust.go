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
	"github.com/jobcache/jobcache/internal/peercert"
)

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
func (c *Client) Contradicts(manifestDigest string) bool {
	return c.trust.signed.Load() && c.ManifestDigest() != "" && c.ManifestDigest() != manifestDigest
}
