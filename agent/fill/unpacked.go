package fill

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
)

// fromUnpacked copies the entry from nodes that have it unpacked. It is for when neither the origin nor a peer has an
// archive as it was published. refusal is the origin's error, which is returned if no peer helps.
// If own is set, the staging has the origin's current archive unpacked, and that is kept if no peer helps.
func (a *attempt) fromUnpacked(ctx context.Context, refusal error, own *store.Result) (result store.Result, err error) {
	peers := a.newClient(ctx, brokerapi.Unpacked, nil)
	defer peers.Close()
	l := a.newLayout()
	downloader := &download.Downloader{Peers: peers}
	refuse := func() error { return refusal }
	err = downloader.Try(ctx, func() error { return peers.FetchManifest(ctx) }, refuse)
	if err != nil && own != nil {
		own.ManifestDigest, err = l.writeManifest(ctx) // A peer's may have replaced it.
		return *own, err
	}
	if err != nil {
		return result, err
	}
	log.FromContext(ctx).Info("Copying the unpacked files from peers", "cause", refusal.Error())
	if err := a.discard(); err != nil {
		return result, err
	}
	// The archive's checksum cannot be verified without the archive. Items of other tenants must not rely on it.
	result.ManifestDigest, result.Unverified = peers.ManifestDigest(), true
	for member, err := range manifest.Read(a.staging.MetaDir()) {
		if member.Type == manifest.Packed {
			result.Size, result.Digest = member.Size, member.Hashes().Digest()
		} else if err == nil {
			err = errors.Join(l.room.grow(bytesOnDisk(member)), l.room.growUnpacked(1))
		}
		if err != nil {
			return result, err
		}
	}
	return result, l.copyMembers(ctx, func(ctx context.Context, name string, want blob.Piece, w *blob.PieceWriter) error {
		if err := peers.Acquire(ctx, nil); err != nil {
			return err
		}
		defer peers.Release()
		return downloader.Try(ctx, func() error {
			_, err := peers.Piece(ctx, name, w.Index, want, w)
			return err
		}, refuse)
	})
}

// bytesOnDisk leaves out the pieces of zeros, which become holes.
func bytesOnDisk(member manifest.Member) int64 {
	size := member.Size
	for _, hash := range member.Pieces {
		if hash == blob.Zeros() {
			size -= blob.PieceSize
		}
	}
	return content.WholeBlocks(max(size, 0))
}

// getPiece writes a piece of a member, whose hash is in want.
type getPiece func(ctx context.Context, name string, want blob.Piece, w *blob.PieceWriter) error

// copyMembers makes each member of the manifest in the meta directory, in its order.
func (l *layout) copyMembers(ctx context.Context, get getPiece) error {
	root, err := openEmptyDirectory(l.staging.DataPath())
	if err != nil {
		return err
	}
	defer root.Close()
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(filesAtOnce)
	for member, err := range manifest.Read(l.staging.MetaDir()) {
		name := cmp.Or(string(member.Path), ".")
		switch err = cmp.Or(err, context.Cause(groupCtx)); {
		case err != nil:
		case member.Type == manifest.Directory:
			err = makeDirectoryIn(root, name)
		case member.Type == manifest.Symlink:
			err = root.Symlink(string(member.Target), name)
		case member.Type == manifest.HardLink:
			err = root.Link(string(member.Target), name)
		case member.Type == manifest.Regular:
			var file *os.File
			if file, err = root.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
				group.Go(func() error { return copyFile(groupCtx, root, file, member, get) })
			}
		}
		if err != nil {
			return cmp.Or(group.Wait(), err)
		}
	}
	return group.Wait()
}

func copyFile(ctx context.Context, root *os.Root, file *os.File, member manifest.Member, get getPiece) error {
	name, into := string(member.Path), &blob.Blob{File: file, Output: file}
	err := file.Truncate(member.Size)
	for index, hash := range member.Pieces {
		_, length := blob.PieceRange(member.Size, index)
		if err == nil && hash != blob.Zeros() {
			err = get(ctx, name, blob.Piece{Length: length, Hash: hash}, &blob.PieceWriter{Blob: into, Index: index})
		}
	}
	err = errors.Join(err, file.Chmod(content.FileMode), file.Close())
	if err == nil && member.ModTime != nil {
		err = root.Chtimes(name, time.Time{}, time.Unix(*member.ModTime, 0))
	}
	return err
}
