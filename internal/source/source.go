// Package source has what all kinds of origin share: the Source interface, the guarded network, and credentials.
// Each URI scheme has a package below this one, and package schemes lists them.
package source

import (
	"context"
	"errors"
	"io"
	"net/url"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/pathfilter"
	"github.com/jobcache/jobcache/internal/spill"
)

// ErrNoRanges is what Open returns when the source would not start at the offset asked for.
// The blob can still be read from offset 0.
var ErrNoRanges = errors.New("the source does not serve byte ranges")

// Opener reads blobs. It is safe for concurrent use.
type Opener interface {
	// Open reads length bytes of blob from offset, or all the rest if length is negative.
	//
	// The reader returns io.EOF only if every byte arrived and is of blob.Version, so do not trust the bytes before
	// that. If the blob has changed or is gone, the error is fault.SourceChanged.
	// Open tries once; fault.SourceUnavailable tells the caller that another try may work.
	// Cancelling ctx unblocks a Read.
	Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error)
}

// Source is one item's URI, with that item's credentials.
type Source interface {
	Opener
	// Resolve pins what the URI names now, and proves that the credentials may read it.
	// Of a directory it lists the files that keep accepts. An unreachable source fails within seconds.
	// An HTTP server that has taken the request gets FirstByteTimeout: see OnRequestSent.
	Resolve(ctx context.Context, keep func(path string) bool) (Resolution, error)
	// Close drops the source's connections.
	Close() error
}

// FileChecker is a Source at which each file of a directory has its own permissions. Resolve tries only some files.
type FileChecker interface {
	// CheckRead fails unless the credentials may read one of the directory's files. It is safe for concurrent use.
	CheckRead(ctx context.Context, file content.Blob) error
}

// Resolution is what a URI named at one moment.
type Resolution struct {
	// Origin names the object or directory as really dialled (endpoint, NameNode addresses, path), without
	// its version. Equal origins and equal blobs mean equal bytes. It is only ever hashed, never shown.
	Origin string
	// Version is short and safe to show to users. It is empty if the source gives the file or directory no version.
	Version   string
	Directory bool
	// Private and WorldReadable are set by a source that knows who may read the bytes. Private keeps them from other
	// namespaces even if no credential was used, and WorldReadable lets them be shared even if one was.
	Private, WorldReadable bool
	// WebPage is true if the server sent a web page, which is accepted only if it matches the item's sha256.
	WebPage bool
	// Blobs has one element for a file, and none for a Directory.
	Blobs []content.Blob
	// Listing has a Directory's files. The caller closes it.
	Listing *listing.Listing
}

// Config is all that a Source may use. It never falls back on the process's environment or identity.
type Config struct {
	// URI is absolute, with a lower-case scheme and no fragment.
	URI *url.URL
	// Secret is nil if the item has no secretRef.
	Secret Secret
	// Renew, if set, returns the Secret as it is now. GCS calls it, since its access tokens may not last for a long check.
	Renew   func(context.Context) (Secret, error)
	Network *Network
	// Spill is where a long listing goes. If it is nil, the listing stays in memory.
	Spill *spill.Dir
	// Filter is the item's include and exclude, from which Resolve's keep is made.
	// A source passes it on with a packed blob.
	Filter pathfilter.Filter
	// Excluded, if set, reports a directory of which no file is wanted, so that a source that walks need not enter it.
	Excluded func(dir string) bool
	// Pinned, if set, is an earlier Resolution's Version. A source that keeps its history resolves that version
	// instead of the URI's branch or tag.
	Pinned string
	// PreviousVersion, if set, is the Version that the last check found. A source that keeps its history resolves that
	// again if it is still there and the item's files are the same in it, so that they are not fetched again.
	PreviousVersion string
	// Expected is what the item's spec says of its file.
	Expected Expected
	// Previous, if set, is what the last check found. HTTP keeps that version while any replica still serves it.
	Previous *content.Blob
	// ConfirmSize lets HTTP spend a request on testing a size that differs from Previous's.
	ConfirmSize bool
}
