// Package download gets the pieces that are wanted of a blob: from peers if they have them, and otherwise from the origin.
// A fill wants all pieces of a blob, a repair wants those that are damaged, and an on-demand reader wants pages.
package download

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"os"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/diskio"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/internal/content"
)

// oneRequest is the size up to which a blob is not split into ranges.
const oneRequest = 2 * blob.PieceSize

// Resumable reports whether a later try goes on from the pieces of a blob of that size. Otherwise it writes them again.
func Resumable(size int64) bool { return size > oneRequest }

// ErrPeersDisagree ends a download whose pieces each match a trusted hash, but are of different copies of the blob.
var ErrPeersDisagree = errors.New("the pieces from peers do not make up the copy that the origin gave")

// Request is a blob to download into a file.
type Request struct {
	Blob content.Blob
	// Name is the blob's among those of its entry.
	Name string
	// File is open for reading and writing, and may hold anything. The caller closes it after the download.
	File *os.File
	// Journal, if set, is where complete pieces are noted so that a later try can resume. The caller removes it.
	Journal string
	// Checksummed says that the caller checks a digest of the whole, so ranges of a blob with no Version may be joined.
	Checksummed bool
	// Durable is set for a File that is going to be flushed. Its pieces then go to the disk as they come.
	Durable bool
	// Caching counts only for a Durable File, and only if that is known to be large.
	Caching diskio.Caching
	// Grow is asked before File grows beyond Blob.Size. Its error ends the download.
	Grow func(bytes int64) error
}

// Transfer is a download that is under way.
type Transfer struct {
	*Downloader
	Request
	// Pieces says how far it has come.
	Pieces  *blob.Blob
	readers readers
	// ctx ends with the download. atOrigin is set once that has turned to the origin.
	ctx      context.Context
	atOrigin atomic.Bool
	// reserved is how far the file may grow without asking.
	reserved int64
	// sourceChanged is set if the origin has said so. Pieces that came meanwhile may be of either version.
	sourceChanged bool
}

// Start downloads a blob in the background. Cancel ctx to stop it, and Wait for its Pieces before closing the file.
func (d *Downloader) Start(ctx context.Context, request Request) *Transfer {
	ctx, cancel := context.WithCancel(ctx)
	t := &Transfer{Downloader: d, Request: request, ctx: ctx, reserved: max(request.Blob.Size, 0)}
	t.readers.confirming = make(chan struct{}, 1)
	t.Pieces = &blob.Blob{
		File: request.File, Output: request.File, Meter: d.Meter, CPU: d.CPU,
		Restartable: request.Blob.Version == "" && !request.Checksummed,
	}
	if t.Pieces.Restartable {
		t.Blob.Size = content.UnknownSize // The size was only that of an earlier response.
	}
	go func() {
		err := t.run(ctx)
		cancel()
		t.readers.confirming <- struct{}{} // No reader uses the origin after this.
		t.Pieces.End(err)
	}()
	return t
}

func (t *Transfer) run(ctx context.Context) (err error) {
	if err := preallocate(t.File, t.reserved); err != nil {
		return err
	}
	var output *diskio.Writer
	if t.Durable && (t.reserved > blob.PieceSize || t.Blob.Size < 0) {
		if t.Blob.Size <= oneRequest {
			t.Caching = diskio.CacheAlways
		}
		if output, err = t.Disks.NewWriter(t.File, t.Caching); err != nil {
			return err
		}
		t.Pieces.Output = output
		defer func() {
			t.Meter.Enter(stage.Writing)
			defer t.Meter.Leave(stage.Writing)
			// The page cache still has the bytes that the disk did not take, so a later try would believe the journal.
			if closeErr := output.Close(); closeErr != nil {
				err = errors.Join(closeErr, os.RemoveAll(t.Journal))
			}
		}()
	}
	var noted *journal
	if t.Journal != "" && Resumable(t.Blob.Size) {
		if noted, err = resume(ctx, t.Journal, t.Blob, t.Pieces); err != nil {
			return err
		}
	}
	t.Pieces.Completed = func(index int, piece blob.Piece) error {
		if output != nil && (index > 0 || piece.Length == blob.PieceSize) {
			t.Meter.Enter(stage.Writing)
			defer t.Meter.Leave(stage.Writing)
			if err := output.Finish(int64(index)*blob.PieceSize, blob.PieceSize); err != nil {
				return err
			}
		}
		return noted.add(index, piece.Hash)
	}
	err = t.Try(ctx, func() error { return t.fromPeers(ctx) }, func() error { return t.fromOrigin(ctx) })
	if err := errors.Join(err, noted.close(t.sourceChanged)); err != nil {
		return err
	}
	// If a peer has said what the whole blob hashes to, the pieces must add up to that.
	hashes := t.Pieces.Hashes()
	if whole, _ := t.Pieces.Piece(blob.Whole); whole.Complete() && whole.Hash != hashes.Sum() {
		return ErrPeersDisagree
	}
	return trim(t.File, hashes.Size)
}

// peerWindow is how many pieces after one that a reader waits for are asked of peers before the others.
const peerWindow = 32

// fromPeers gets the missing pieces. After peer.ErrNoPeers those that came stay.
func (t *Transfer) fromPeers(ctx context.Context) error {
	size := t.Blob.Size
	if size < 0 { // Then there are no pieces to ask for until a peer has all of the blob.
		whole, err := t.learnWhole(ctx)
		if err != nil {
			return err
		}
		size = whole.Length
		if err := t.reserve(size); err != nil {
			return err
		}
	}
	group, groupCtx := errgroup.WithContext(ctx)
	for missing := t.Pieces.Missing(size); len(missing) > 0; {
		if t.Origin.AwaitResume(groupCtx) != nil || t.Peers.Acquire(groupCtx, t.readers.waiting) != nil {
			break
		}
		// A digest is computed in order, and with no manifest a reader can have no piece before all of them.
		at, pieceCtx := 0, groupCtx
		urgent := t.readers.waiting()
		if !t.Checksummed || t.Peers.ManifestDigest() != "" {
			var distance int
			at, distance = t.readers.next(missing, peerWindow)
			urgent = distance >= 0
		}
		if urgent {
			pieceCtx = peer.Urgent(groupCtx)
		}
		index := missing[at]
		missing = without(missing, at, 1)
		group.Go(func() error {
			defer t.Peers.Release()
			_, length := blob.PieceRange(size, index)
			w := &blob.PieceWriter{Blob: t.Pieces, Index: index}
			piece, err := t.Peers.Piece(pieceCtx, t.Name, index, blob.Piece{Length: length}, w)
			if err != nil {
				return err
			}
			t.progressed.Store(true)
			if len(piece.Signature) == 0 { // Its hash is the manifest's, which a node wrote after it had verified the whole.
				t.readers.setChecked(index)
			}
			return t.Pieces.Set(index, piece)
		})
	}
	if err := cmp.Or(group.Wait(), context.Cause(ctx)); err != nil || t.Blob.Size <= blob.PieceSize {
		return err
	}
	// Pieces are passed on as they arrive. Only the end of the first node's download shows that the source did not change.
	_, err := t.learnWhole(ctx)
	return err
}

func (t *Transfer) learnWhole(ctx context.Context) (blob.Piece, error) {
	whole, err := t.Peers.Piece(ctx, t.Name, blob.Whole, blob.Piece{}, new(bytes.Buffer))
	if err != nil {
		return whole, err
	}
	return whole, t.Pieces.Set(blob.Whole, whole)
}

// reserve lets the file grow to a size.
func (t *Transfer) reserve(size int64) error {
	if size <= t.reserved {
		return nil
	}
	growth := size - t.reserved
	t.reserved = size
	return t.Grow(growth)
}

// preallocate keeps a file contiguous though it is written in many places, and finds a full disk at once.
func preallocate(file *os.File, size int64) error {
	if size < blob.PieceSize {
		return nil
	}
	for {
		switch err := unix.Fallocate(int(file.Fd()), 0, 0, size); {
		case err == nil, errors.Is(err, unix.EOPNOTSUPP):
			return nil
		case !errors.Is(err, unix.EINTR):
			return &os.PathError{Op: "fallocate", Path: file.Name(), Err: err}
		}
	}
}

// trim drops what an earlier try, or a size that was only a hint, left beyond the end.
func trim(file *os.File, size int64) error {
	info, err := file.Stat()
	if err != nil || info.Size() == size {
		return err
	}
	return file.Truncate(size)
}
