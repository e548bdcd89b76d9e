package fill

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
)

// fromUnpacked copies the entry from nodes that have it unpacked. It is for when neither the origin nor a peer has an
// archive as it was published. refusal is the origin's error, which is returned if no peer helps.
func (a *attempt) fromUnpacked(ctx context.Context, refusal error) (result store.Result, err error) {
	peers := a.newClient(ctx, brokerapi.Unpacked, nil)
	defer peers.Close()
	l := newLayout(a.staging, a.entry)
	l.downloader.Peers = peers
	l.downloader.Origin = origin.Refusing(refusal)
	err = l.downloader.Try(ctx, func() error { return peers.FetchManifest(ctx) }, func() error { return refusal })
	if err != nil {
		return result, err
	}
	log.FromContext(ctx).Info("Copying the unpacked files from peers", "cause", refusal.Error())
	if err := a.discard(); err != nil {
		return result, err
	}
	result.ManifestDigest = peers.ManifestDigest()
	for member, err := range manifest.Read(a.staging.MetaDir()) {
		if member.Type == manifest.Packed {
			result.Size, result.Digest = member.Size, member.Hashes().Digest()
		} else if err == nil {
			err = errors.Join(l.room.grow(content.WholeBlocks(member.Size)), l.room.growUnpacked(1))
		}
		if err != nil {
			return result, err
		}
	}
	return result, l.copyMembers(ctx)
}

// copyMembers makes each member of the manifest in the meta directory, in its order.
func (l *layout) copyMembers(ctx context.Context) error {
	if err := makeDataDirectory(l.staging.DataPath()); err != nil {
		return err
	}
	root, err := os.OpenRoot(l.staging.DataPath())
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
				group.Go(func() error { return l.copyFile(groupCtx, root, file, member) })
			}
		}
		if err != nil {
			return cmp.Or(group.Wait(), err)
		}
	}
	return group.Wait()
}

func (l *layout) copyFile(ctx context.Context, root *os.Root, file *os.File, member manifest.Member) error {
	name := string(member.Path)
	_, err := l.downloader.Start(ctx, download.Request{
		Blob: content.Blob{Path: name, Size: member.Size}, Name: name, File: file, Checksummed: true, Durable: true,
	}).Wait()
	err = errors.Join(err, file.Chmod(content.FileMode), file.Close())
	if err == nil && member.ModTime != nil {
		err = root.Chtimes(name, time.Time{}, time.Unix(*member.ModTime, 0))
	}
	return err
}
