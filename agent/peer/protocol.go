package peer

import (
	"context"
	"errors"
	"fmt"

	"github.com/jobcache/jobcache/agent/blob"
)

// Each call is a GET over HTTP/1.1, about the entry that the caller's certificate names. Unlike HTTP/2, that gives each
// piece a connection of its own, and so the bandwidth of a flow and a core.
// It gives the digest of the recorded manifest, if the caller knows one. A server whose copy has it signs nothing.
// A server answers 410 if it does not have what is asked for, and 429 if it is at its upload limit.
const (
	// pathPiece takes a blob's name and a piece's index, and sends the piece's bytes as they arrive.
	// For the index blob.Whole it sends no bytes. A node that is still filling the entry adds the trailers below.
	pathPiece = "/peer/v2/piece"
	// pathStatus takes the same, and answers at once with headerProgress and headerComplete.
	pathStatus = "/peer/v2/status"
	// pathMeta takes ListingFile or manifest.File as the name, and sends that file.
	pathMeta = "/peer/v2/meta"
	// pathHasPages takes the number of an on-demand page as the index and a count as the name, and answers with headerPages.
	pathHasPages = "/peer/v2/has-pages"
	// pathPage takes the number of a page as the index, and sends the page once it is there.
	pathPage = "/peer/v2/page"
)

const (
	// queryBackground is set if no pod waits for the bytes.
	queryBackground = "background"
	// queryUrgent is set if a running pod waits to read them.
	queryUrgent = "urgent"

	// headerPages has a 1 for each page that the server has or is getting, and a 0 for each other.
	headerPages = "Pages"

	// headerProgress is a number that changes while the server's own download advances.
	headerProgress = "Progress"
	// headerComplete is set if the server has all of the piece.
	headerComplete = "Complete"

	// trailerPiece is a blob.Piece as JSON, with the signature of a node that was sent to the origin.
	trailerPiece = "Piece"
	// trailerFailure is set if the bytes that were sent are no use. With failureRetry, another request may work.
	trailerFailure = "Failure"
	failureRetry   = "retry"
)

// ListingFile is a directory's pinned listing, in its entry's meta directory. The controller may lose its own copy.
const ListingFile = "listing.zst"

var (
	errRetry    = errors.New("the peer has dropped the bytes that it sent")
	errGone     = errors.New("the peer does not have the bytes")
	errFailed   = errors.New("the peer's own download has failed")
	errBusy     = errors.New("the peer is at its upload limit")
	errProtocol = errors.New("the peer speaks another version of the protocol")
	errDamaged  = errors.New("the peer sent bytes that do not match their hash")
	errUnsigned = errors.New("the peer's hash does not come from a node that was sent to the origin")
)

type urgentKey struct{}

// Urgent returns a context in which Client.Piece asks the peer to download the piece before others.
func Urgent(ctx context.Context) context.Context { return context.WithValue(ctx, urgentKey{}, true) }

// protocol is the only one that peers offer in their TLS handshake.
const protocol = "http/1.1"

// statement is what a signature vouches for: that a piece of a blob had this length and hash at the origin.
func statement(name string, index int, piece blob.Piece) []byte {
	return fmt.Appendf(nil, "%d %d %x %s", index, piece.Length, [32]byte(piece.Hash), name)
}
