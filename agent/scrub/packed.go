package scrub

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/agent/store"
)

// checkPacked drops an entry's packed archives if one is damaged. Only peers read them, so no pod is told.
func (s *Scrubber) checkPacked(ctx context.Context, files store.Files, reads *pacer) {
	dir, err := os.OpenRoot(files.PackedDir)
	if err != nil {
		return // They were evicted meanwhile.
	}
	defer dir.Close()
	for member, err := range manifest.Read(files.MetaDir) {
		if err != nil || member.Type != manifest.Packed { // The packed members come first.
			return
		}
		name := strings.TrimPrefix(string(member.Path), blob.PackedPrefix)
		found, err := manifest.Tree{Open: reads.open}.Hash(ctx, dir, name)
		// Any other error says nothing about the disk: a fill deletes a packed layer when it needs the room.
		if errors.Is(err, unix.EIO) || err == nil && !slices.Equal(found.Pieces, member.Pieces) {
			log.FromContext(ctx).Info("Dropped the entry's packed archives, since one is damaged")
			s.Metrics.Damaged()
			s.Store.DropPacked(files)
			return
		}
	}
}
