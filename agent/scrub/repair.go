package scrub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// retryInterval is the pause between two tries at a repair, or at telling a pod.
const retryInterval = 5 * time.Second

// found takes a damaged entry from new pods at once, and repairs it in the background. The same goes for the other
// versions of a directory that share a damaged file. damaged is empty if more than the bytes of files is wrong.
func (s *Scrubber) found(ctx context.Context, files store.Files, damaged []manifest.Damage, cause error) {
	// All versions are withheld before any repair begins, since a repair may fetch a new copy that links their files.
	repairs := []func(){s.withhold(ctx, files, damaged, cause)}
	for other := range s.entries() {
		if files.Entry.Lineage == "" || other.Entry.Lineage != files.Entry.Lineage {
			continue
		}
		shared := slices.DeleteFunc(slices.Clone(damaged), func(file manifest.Damage) bool {
			return !file.Shared(files.DataPath, other.DataPath)
		})
		if len(shared) > 0 {
			repairs = append(repairs, s.withhold(ctx, other, shared, describe(shared)))
		}
	}
	for _, repair := range repairs {
		s.repairs.Go(repair)
	}
}

// withhold keeps an entry from new pods until the function that it returns has repaired or replaced it.
func (s *Scrubber) withhold(ctx context.Context, files store.Files, damaged []manifest.Damage, cause error) func() {
	log.FromContext(ctx).Error(cause, "Entry is damaged", "key", files.Entry.Key)
	s.Metrics.Damaged()
	holders := s.Store.Holders(files.Entry.Key)
	release := s.Store.Withhold(files, fmt.Errorf("the cached copy is damaged, and is being repaired: %w", cause))
	return func() {
		s.tell(ctx, files, holders, false, cause.Error()+". The pod may have read wrong bytes; the copy is being repaired")
		err := cause
		if len(damaged) > 0 {
			err = s.withHolder(ctx, files, func(holder store.Hold) error {
				return s.Filler.Repair(ctx, holder.Claim, files, damaged)
			})
		}
		if err != nil {
			log.FromContext(ctx).Info("The entry cannot be repaired in place, so it is replaced", "cause", err.Error())
			s.Store.Quarantine(files, cause)
			err = s.withHolder(ctx, files, func(holder store.Hold) error { return s.replace(ctx, holder, files, damaged) })
		}
		release()
		switch {
		case ctx.Err() != nil || len(holders) == 0:
		case err == nil && len(damaged) > 0:
			log.FromContext(ctx).Info("Entry is repaired")
			s.tell(ctx, files, holders, true, "its files have the right bytes again")
		default:
			s.tell(ctx, files, holders, false, fmt.Sprintf("this pod's copy stays damaged (%v): replace the pod", cmp.Or(err, cause)))
		}
	}
}

var errNoPod = errors.New("no pod has the entry, so there are no credentials for its source")

// withHolder does work with the access of a pod that has the entry. It tries again while the failure may pass.
func (s *Scrubber) withHolder(ctx context.Context, files store.Files, work func(store.Hold) error) error {
	for {
		err, mayPass := errNoPod, false
		for _, holder := range s.Store.Holders(files.Entry.Key) {
			if err = work(holder); err == nil {
				return nil
			}
			mayPass = mayPass || fault.Is(err, fault.Transient)
			if !fault.Is(err, fault.Unauthorized) { // Another pod's credentials would change nothing.
				break
			}
		}
		if !mayPass || clock.Sleep(ctx, retryInterval) != nil {
			return err
		}
	}
}

// replace fetches a new copy of an entry for new pods, and mends the files that running pods have from it.
func (s *Scrubber) replace(ctx context.Context, holder store.Hold, old store.Files, damaged []manifest.Damage) error {
	holder.ID = "repair of " + string(old.Entry.Key)
	item := itemOf(holder, old.Entry)
	item.Streaming = false // The files are copied from the whole entry.
	holder.Revision.Items = []content.Item{item}
	lease, err := s.Store.Acquire(ctx, holder, s.Filler.For(holder.Claim))
	for _, file := range damaged {
		if err == nil {
			err = file.CopyFrom(lease.Entries[0].Path, old.DataPath)
		}
	}
	return errors.Join(err, s.Store.Release(holder.ID))
}

// itemOf returns the item for which a hold has an entry: by its key, or by its digest.
func itemOf(holder store.Hold, entry content.Entry) content.Item {
	for _, item := range holder.Revision.Items {
		if item.Key == entry.Key || item.DigestKey != "" && item.DigestKey == entry.DigestKey {
			return item
		}
	}
	return content.Item{Entry: entry}
}

// tell has the controller put an event on each holder's pod.
func (s *Scrubber) tell(ctx context.Context, files store.Files, holders []store.Hold, repaired bool, message string) {
	for _, holder := range holders {
		claim, item := holder.Claim, itemOf(holder, files.Entry)
		damage := brokerapi.Damage{Claim: claim, Repaired: repaired, Message: fmt.Sprintf("item %q: %s", item.Name, message)}
		if repaired && item.Streaming {
			damage.Message += ", but if the pod started during the download, the kernel may keep wrong ones for it: replace such a pod"
		}
		logger := log.FromContext(ctx).WithValues("pod", claim.Namespace+"/"+claim.Pod, "jobCache", claim.JobCache, "item", item.Name)
		logger.Info("Telling a pod of damage", "repaired", repaired)
		s.repairs.Go(func() {
			for fault.Is(s.Broker.Damaged(ctx, damage), fault.Transient) && clock.Sleep(ctx, retryInterval) == nil {
				logger.V(1).Info("Trying again to tell a pod of damage")
			}
		})
	}
}
