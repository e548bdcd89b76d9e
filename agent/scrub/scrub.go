// Package scrub checks the bytes of each entry against its manifest, and repairs what the disk has damaged.
package scrub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/agent/metrics"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
)

// Broker tells pods of damage.
type Broker interface {
	Damaged(context.Context, brokerapi.Damage) error
}

// Scrubber checks one entry at a time.
type Scrubber struct {
	// Interval is how often each entry is checked. If it is 0, entries are only given the manifests that they lack.
	Interval time.Duration
	Store    *store.Store
	Filler   *fill.Filler
	Broker   Broker
	Metrics  *metrics.Metrics
	// PagesDamaged is called when pages of an on-demand entry have been dropped.
	PagesDamaged func(content.Key)

	repairs sync.WaitGroup
}

// Run checks entries until ctx ends.
func (s *Scrubber) Run(ctx context.Context) error {
	defer s.repairs.Wait()
	if err := useIdlePriority(); err != nil {
		log.FromContext(ctx).Error(err, "Checks of the cache will read at normal priority")
	}
	pause := min(max(cmp.Or(s.Interval, time.Hour)/10, time.Second), time.Minute)
	for {
		// Entries with no manifest come first, since peers cannot take them until they have one.
		for _, step := range []func(context.Context, store.Files) error{s.addManifest, s.checkIfDue} {
			for files := range s.entries() {
				logger := log.FromContext(ctx).WithValues("uri", files.Entry.URI, "namespace", files.Entry.Namespace)
				if err := step(log.IntoContext(ctx, logger), files); err != nil && ctx.Err() == nil {
					logger.Error(err, "Could not check an entry")
				}
			}
		}
		if clock.Sleep(ctx, pause) != nil {
			return nil
		}
	}
}

func (s *Scrubber) entries() iter.Seq[store.Files] {
	return func(yield func(store.Files) bool) {
		for _, key := range s.Store.Keys() {
			if files, ok := s.Store.Files(key); ok && !yield(files) {
				return
			}
		}
	}
}

// addManifest is for the entries of releases that wrote none.
func (s *Scrubber) addManifest(ctx context.Context, files store.Files) error {
	if files.ManifestDigest != "" {
		return nil
	}
	return s.Store.AddManifest(files, func(path string) (string, error) {
		tree := manifest.Tree{Path: files.DataPath, Open: openDirect}
		digest, err := manifest.Write(ctx, path, tree, files.Entry.Kind, files.MetaDir)
		return digest, errors.Join(err, os.Chtimes(path, time.Time{}, manifest.NeverChecked))
	})
}

func (s *Scrubber) checkIfDue(ctx context.Context, files store.Files) error {
	if s.Interval == 0 || files.ManifestDigest == "" {
		return nil
	}
	if time.Since(manifest.LastCheck(files.MetaDir)).Abs() < s.Interval {
		return nil
	}
	start := time.Now()
	reads := &pacer{ctx: ctx, since: start, read: s.Metrics.Scrubbed}
	damaged, err := manifest.Check(ctx, manifest.Tree{Path: files.DataPath, Open: reads.open}, files.MetaDir, files.ManifestDigest)
	if current, _ := s.Store.Files(files.Entry.Key); current.DataPath != files.DataPath || ctx.Err() != nil {
		return nil //nolint:nilerr // It was evicted meanwhile, which explains any error.
	}
	switch {
	case errors.Is(err, manifest.ErrMismatch) || errors.Is(err, fs.ErrNotExist) || manifest.IsDiskDamage(err):
		s.found(ctx, files, nil, err)
	case err != nil:
		return err
	case len(damaged) > 0:
		s.found(ctx, files, damaged, describe(damaged))
	case files.PackedDir != "":
		s.checkPacked(ctx, files, reads)
	case files.Entry.OnDemand:
		if err := s.checkPages(ctx, files, reads); err != nil {
			return err
		}
	}
	_ = manifest.SetLastCheck(files.MetaDir, start) // The entry may be gone by now.
	return nil
}

func describe(damaged []manifest.Damage) error {
	if damaged[0].Path == "" {
		return errors.New("its bytes have changed on the disk")
	}
	return fmt.Errorf("%d of its files have changed on the disk, among them %.300q", len(damaged), damaged[0].Path)
}

// checkPages drops an on-demand entry's damaged pages. They are fetched again when they are next read.
func (s *Scrubber) checkPages(ctx context.Context, files store.Files, reads *pacer) error {
	dropped, err := s.Store.Pages(files.Entry.Key).Verify(ctx, reads.readFile)
	if dropped > 0 {
		s.Metrics.Damaged()
		s.PagesDamaged(files.Entry.Key)
		log.FromContext(ctx).Info("Dropped damaged pages", "pages", dropped)
		s.tell(ctx, files, s.Store.Holders(files.Entry.Key), false, fmt.Sprintf(
			"%d cached pages had changed on the disk, and are fetched again. Replace the pod if it may have read them", dropped))
	}
	return err
}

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
		if manifest.IsDiskDamage(err) || err == nil && !slices.Equal(found.Pieces, member.Pieces) {
			log.FromContext(ctx).Info("Dropped the entry's packed archives, since one is damaged")
			s.Metrics.Damaged()
			s.Store.DropPacked(files)
			return
		}
	}
}
