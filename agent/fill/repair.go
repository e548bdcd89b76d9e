package fill

import (
	"context"
	"path/filepath"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
)

// Repair writes the right bytes over an entry's damaged pieces, in place, so that running pods get them too.
// It takes them from peers or from the origin, with the access of a claim that has the entry.
func (f *Filler) Repair(ctx context.Context, claim brokerapi.Claim, files store.Files, damaged []manifest.Damage) error {
	access, user := f.newAccess(claim, files.Entry.Key), &budget.User{Tenant: claim.Namespace}
	downloader := &download.Downloader{Origin: origin.New(origin.Config{
		Connect: access.connect, Timeouts: origin.DefaultTimeouts(), Budget: f.Budget, User: user,
		Received: f.Metrics.Received,
	})}
	defer downloader.Origin.Close()
	if f.Peers != nil {
		peers := f.Peers.NewClient(ctx, peer.Options{
			Request: access.request, Want: brokerapi.Unpacked, Received: f.Metrics.ReceivedFromPeer,
			User: user, Connections: 1,
		})
		defer peers.Close()
		downloader.Peers = peers
	}
	pinned := map[manifest.Path]*content.Blob{}
	for _, file := range damaged {
		pinned[file.Path] = nil
	}
	for record := range manifest.ReadRecords(filepath.Join(files.MetaDir, manifest.RecordsFile)) {
		name := manifest.Path(blob.Name(files.Entry.Kind, record.Blob))
		if _, wanted := pinned[name]; wanted {
			pinned[name] = &record.Blob
		}
	}
	for _, file := range damaged {
		err := file.Overwrite(files.DataPath, func(index int, want blob.Piece) ([]byte, error) {
			return downloader.Piece(ctx, string(file.Path), pinned[file.Path], index, want)
		})
		if err != nil {
			return err
		}
	}
	return nil
}
