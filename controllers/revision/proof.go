package revision

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/lru"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// A namespace's cached files are shared by all of its credentials. So a credential must prove that it can read each
// file of a directory before its job gets the cached copy, which takes one request per file. For a directory of more
// than content.FewFiles, the proof is deferred as long as only one credential has used the directory, since everything
// cached was then fetched with that credential.
const (
	proofBatch       = 1000 // files between two records of progress
	concurrentChecks = 32
	checkTries       = 4
	// A file is tried again after a multiple of checkPause, unless the source asks for more than maxCheckPause.
	checkPause    = 200 * time.Millisecond
	maxCheckPause = 10 * time.Second
	// maxProofsInProgress bounds the cache of progress, whose elements take up to about 16 KiB each.
	maxProofsInProgress = 1024
)

// proofs tracks the proofs that this replica has started.
type proofs struct {
	running singleflight.Group
	// progress has a proofProgress for each credential and directory.
	progress *lru.Cache
}

// authorizeNewJob makes sure that a new job gets no cached file that its credentials cannot read. It may change the
// item's key.
func (r *Resolver) authorizeNewJob(ctx context.Context, item *Item, with credentials, files *listing.Listing) error {
	if ReadersName(item) == "" {
		return nil
	}
	from, err := r.open(ctx, item, with)
	if err != nil {
		return err
	}
	defer from.Close()
	checker, perFile := from.(source.FileChecker)
	if !perFile {
		return nil
	}
	credential, name := with.key(), item.Location.credentialsName()
	known, err := updateReaders(ctx, r.Client, item, credential, func(known *readers) {
		if item.ManyFiles && known.SoleCredential == credential && len(known.Unproved) < maxUnproved &&
			!slices.Contains(known.Unproved, name) {
			known.Unproved = append(known.Unproved, name)
		}
	})
	if err != nil {
		return err
	}
	deferred := item.ManyFiles && known.SoleCredential == credential && slices.Contains(known.Unproved, name)
	proved := slices.Contains(known.Proofs, proofKey(credential, item))
	otherIsSole := known.SoleCredential != "" && known.SoleCredential != credential
	if !deferred && (!proved || otherIsSole) {
		if known, err = r.prove(ctx, item, credential, checker, files); err != nil {
			return err
		}
	} else if !deferred && item.ManyFiles {
		// Another replica may have made the proof. Remember it, so that this replica's next proof resumes from it.
		complete := proofProgress{spans: []provedSpan{{files.Digest, wholeListing}}}
		r.proofs.progress.Add(progressKey(credential, item), complete)
	}
	if item.OnDemand {
		item.Key = known.pagesKey(item.Key, name)
	}
	return nil
}

// Authorize fails unless a job may see its cached directories. Call it once a node has them. If another credential has
// used a directory since this job's proof was deferred, it may have fetched the files, so the proof is made now.
func (a *Access) Authorize(ctx context.Context, record *Record) error {
	for i := range record.Items {
		item := &record.Items[i]
		if ReadersName(item) == "" || !item.ManyFiles || item.OnDemand {
			continue
		}
		known, err := loadReaders(ctx, a.resolver.Client, item, &corev1.Secret{})
		if err == nil && known != nil {
			err = a.proveDeferred(ctx, record, item, known)
		}
		if err != nil {
			return fmt.Errorf("item %q: %w", item.Name, err)
		}
	}
	return nil
}

func (a *Access) proveDeferred(ctx context.Context, record *Record, item *Item, known *readers) error {
	with, err := a.resolver.credentials(ctx, record.Namespace, item.Location)
	credential := with.key()
	if err != nil || known.SoleCredential == credential || slices.Contains(known.Proofs, proofKey(credential, item)) {
		return err
	}
	key := string(proofKey(credential, item))
	_, err = kube.SingleFlight(ctx, &a.flights, key, func(ctx context.Context) (*readers, error) {
		item, err := a.resolver.withURI(ctx, record, item)
		if err != nil {
			return nil, err
		}
		// The Secret may have been changed to name a server that allows anything.
		if err := a.verifyOrigin(ctx, record, item, with); err != nil {
			return nil, err
		}
		files, err := a.Listing(ctx, record, item)
		if err != nil {
			return nil, err
		}
		defer files.Close()
		from, err := a.resolver.open(ctx, item, with)
		if err != nil {
			return nil, err
		}
		defer from.Close()
		return a.resolver.prove(ctx, item, credential, from.(source.FileChecker), files)
	})
	return err
}

// open returns a private item's source, which the caller closes.
func (r *Resolver) open(ctx context.Context, item *Item, with credentials) (_ source.Source, err error) {
	defer recoverPanic(ctx, &url.URL{}, &err)
	c, err := r.connect(ctx, item.Namespace, false, item.Location, with)
	if err != nil {
		return nil, err
	}
	return schemes.New(r.config(c))
}

// recordReader records a credential that an agent is about to get, since the Secret may have changed after the check.
func (a *Access) recordReader(ctx context.Context, item *Item, with credentials) error {
	if ReadersName(item) == "" {
		return nil
	}
	credential := with.key()
	known, err := loadReaders(ctx, a.resolver.Client, item, &corev1.Secret{})
	if err == nil && known != nil && known.SoleCredential != "" && known.SoleCredential != credential {
		_, err = updateReaders(ctx, a.resolver.Client, item, credential, func(known *readers) {
			known.usedBy(credential)
		})
	}
	return err
}

func progressKey(credential content.Key, item *Item) content.Key {
	return content.KeyOf(string(credential), ReadersName(item))
}

// prove checks that a credential can read each file of a listing, and records the proof.
func (r *Resolver) prove(
	ctx context.Context, item *Item, credential content.Key, from source.FileChecker, files *listing.Listing,
) (*readers, error) {
	key, proofs := proofKey(credential, item), r.proofs
	known, err, _ := proofs.running.Do(string(key), func() (any, error) {
		remembered, _ := proofs.progress.Get(progressKey(credential, item))
		progress, _ := remembered.(proofProgress)
		err := progress.checkFiles(ctx, from, files, func(digest string) *listing.Listing {
			if !item.ManyFiles {
				// Prove a small directory from the start. That is quick, and notices a changed access policy.
				return nil
			}
			return r.listings.get(digest)
		})
		proofs.progress.Add(progressKey(credential, item), progress)
		if err != nil {
			return (*readers)(nil), err
		}
		return updateReaders(ctx, r.Client, item, credential, func(known *readers) {
			known.usedBy(credential)
			if !slices.Contains(known.Proofs, key) {
				known.Proofs = append(known.Proofs[max(0, len(known.Proofs)+1-maxProofs):], key)
			}
		})
	})
	return known.(*readers), err
}

func (p *proofProgress) checkFiles(
	ctx context.Context, from source.FileChecker, files *listing.Listing, cached func(string) *listing.Listing,
) error {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	if p.deniedIn == files.Digest {
		if err := checkFile(ctx, from, p.denied); err != nil {
			return err
		}
	}
	var batch []content.Blob
	checkUpTo := func(path string) error {
		failed, err := checkBatch(ctx, from, batch)
		batch = batch[:0]
		if err == nil {
			p.add(provedSpan{files.Digest, path})
		} else if fault.ReasonOf(err) == fault.AccessDenied {
			p.denied, p.deniedIn = failed, files.Digest
		}
		return err
	}
	for file, err := range p.unproved(files, cached) {
		if err != nil {
			return err
		}
		batch = append(batch, file)
		if len(batch) == proofBatch {
			if err := checkUpTo(file.Path); err != nil {
				return err
			}
		}
	}
	return checkUpTo(wholeListing)
}

// checkBatch returns the first failure, with its file.
func checkBatch(
	ctx context.Context, from source.FileChecker, batch []content.Blob,
) (failed content.Blob, failure error) {
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(concurrentChecks)
	var first sync.Once
	for _, file := range batch {
		group.Go(func() error {
			err := checkFile(running, from, file)
			if err != nil {
				first.Do(func() { failed, failure = file, err })
			}
			return err
		})
	}
	_ = group.Wait() // Its error is failure, or the cancellation that followed.
	return failed, failure
}

func checkFile(ctx context.Context, from source.FileChecker, file content.Blob) (err error) {
	defer recoverPanic(ctx, &url.URL{}, &err)
	for try := 1; ; try++ {
		if err = ctx.Err(); err == nil {
			err = from.CheckRead(ctx, file)
		}
		failure, _ := errors.AsType[*fault.Error](err)
		switch reason := fault.ReasonOf(err); {
		case reason == fault.AccessDenied:
			return fmt.Errorf("the credentials must be able to read each of its files, "+
				"or exclude must leave that one out: %w", err)
		case reason == fault.Internal:
			return fault.New(fault.SourceUnavailable, "access to each of its files is not proved yet: %w", err)
		case !reason.Is(fault.Transient) || try == checkTries || failure.RetryAfter > maxCheckPause:
			return err
		}
		select {
		case <-time.After(wait.Jitter(time.Duration(try)*checkPause, 1) + failure.RetryAfter):
		case <-ctx.Done():
		}
	}
}
