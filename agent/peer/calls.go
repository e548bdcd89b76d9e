package peer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"net/url"
	"strconv"

	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/pipeline"
	"github.com/jobcache/jobcache/internal/spill"
)

const (
	maxSummary = 1 << 10
	// maxSize is past any disk.
	maxSize = 1 << 50
)

var errDamaged = errors.New("a piece from it does not match its hash")

// about returns a question about a blob's piece. Every node puts that piece in the same stripe.
func (g *Group) about(blob content.Blob, index int, path string, limit int64) *question {
	name := fill.NameOf(g.kind, blob)
	hash := fnv.New32a()
	_, _ = io.WriteString(hash, name)
	return &question{
		path: path, query: url.Values{"blob": {name}, "piece": {strconv.Itoa(index)}},
		stripe: (int(hash.Sum32()>>8) + index) % pipeline.Stripes, limit: limit,
	}
}

// Piece implements download.Peers.
func (g *Group) Piece(ctx context.Context, blob content.Blob, index int, length int64, receive func(io.Reader) (download.Hash, error)) (final bool, err error) {
	err = g.ask(ctx, g.about(blob, index, pathPiece, length), func(l *link, a *answer) error {
		hash, err := receive(io.TeeReader(a, counter(func(bytes int64) {
			l.worked(bytes)
			g.fetched(bytes)
		})))
		switch {
		case errors.Is(a.err, io.EOF):
			return fmt.Errorf("%w: a piece is short", errMalformed)
		case a.err != nil:
			return a.err
		case err != nil:
			return ownError{err}
		}
		if _, err := io.Copy(io.Discard, a); err != nil {
			return err
		}
		if final = a.ending.final; a.ending.hash != hash {
			return errDamaged
		}
		return nil
	})
	return final, err
}

// counter is told how many bytes are written to it.
type counter func(bytes int64)

func (c counter) Write(p []byte) (int, error) {
	c(int64(len(p)))
	return len(p), nil
}

// Summary implements download.Peers.
func (g *Group) Summary(ctx context.Context, blob content.Blob) (summary download.Summary, err error) {
	err = g.ask(ctx, g.about(blob, 0, pathSummary, maxSummary), func(_ *link, a *answer) error {
		text, err := io.ReadAll(a)
		if err == nil {
			summary, err = parseSummary(text)
		}
		return err
	})
	return summary, err
}

func parseSummary(text []byte) (summary download.Summary, err error) {
	if json.Unmarshal(text, &summary) != nil || summary.Size < 0 || summary.Size > maxSize || summary.Digest == "" {
		return download.Summary{}, fmt.Errorf("%w: it is no summary", errMalformed)
	}
	return summary, nil
}

// Listing returns the entry's listing with no help from the source, or download.ErrNoPeers. The caller closes it.
func (g *Group) Listing(ctx context.Context, dir *spill.Dir) (files *listing.Listing, err error) {
	g.mu.Lock()
	blob, digest := g.told.Blob, g.told.ListingDigest
	g.mu.Unlock()
	if blob != nil {
		return listing.Write(nil, listing.Of(*blob))
	}
	err = g.ask(ctx, &question{path: pathListing, limit: listing.MaxPacked}, func(l *link, a *answer) (err error) {
		files, err = listing.Receive(dir, io.TeeReader(a, counter(l.worked)), digest)
		if errors.Is(err, listing.ErrWrongDigest) {
			return fmt.Errorf("%w: its listing is not the pinned one", errMalformed)
		}
		return err
	})
	return files, err
}
