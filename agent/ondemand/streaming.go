package ondemand

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/agent/fusemount"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/spill"
)

const (
	// betweenTries is how often a read looks for the entry while no try at its download is running.
	betweenTries = 10 * time.Millisecond
	// refillPause is how soon the store is asked again after a failure. It has a back-off of its own.
	refillPause = 250 * time.Millisecond
)

var errNotReadable = fault.New(v1alpha1.ReasonFetching, "the download has just ended or failed")

// filling is the part of a view that only a Streaming item has.
type filling struct {
	// listing belongs to the keeper's connection, so that the next agent has it whatever became of the download.
	listing *os.File
	// running is set while a goroutine sees to the download. completed is set once the entry has been whole.
	running, completed atomic.Bool
	lastFailure        atomic.Pointer[failure]
	// served is set once a reader may have got bytes that a peer vouched for. rejections counts the times that such
	// bytes turned out to be bad, and spoiled is set if that came after served.
	served     atomic.Bool
	rejections atomic.Int64
	spoiled    atomic.Pointer[error]
}

type failure struct {
	err error
	at  time.Time
}

// copyListing returns a file with no name that has the listing of an entry that is being filled.
func (s *Service) copyListing(key content.Key) (*os.File, error) {
	progress := s.Filler.Progress(key)
	dir, onDisk := s.Store.TempDir(key)
	if progress == nil || !onDisk {
		return nil, errNotReadable
	}
	files := progress.Listing()
	if files == nil {
		return nil, errNotReadable
	}
	defer files.Close()
	file, err := spill.CreateUnnamed(dir)
	if err != nil {
		return nil, err
	}
	if _, err := file.ReadFrom(files.Reader()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// keepFilling has the entry filled, in the name of one pod after another, until it is whole or no pod has it.
func (v *view) keepFilling() {
	if !v.filling.running.CompareAndSwap(false, true) {
		return
	}
	go func() {
		for turn := 0; ; turn++ {
			err := origin.ErrNoPod
			pods := v.pods()
			if len(pods) > 0 {
				pod := pods[turn%len(pods)]
				err = v.Store.Await(v.lifetime, pod.Hold, v.Key, v.Filler.For(pod.Claim))
			}
			whole := v.isStored(v.Key) // One pod's success is not enough, since it may have got a mirror's entry.
			switch {
			case errors.Is(err, store.ErrClosed):
				return // Reads stay unanswered, for the next agent.
			case whole:
				v.filling.completed.Store(true)
			case err != nil && !errors.Is(err, store.ErrReleased):
				v.filling.lastFailure.Store(&failure{err, time.Now()})
			}
			if clock.Sleep(v.lifetime, refillPause) != nil || whole || len(pods) == 0 {
				v.filling.running.Store(false)
				return
			}
		}
	}()
}

// openArrived returns the local file once a range of it may be read, and whether all of it may.
// It fails when the download does, or after Patience if another try may still succeed.
func (v *view) openArrived(ctx context.Context, file *node, offset, length int64) (_ *os.File, whole bool, _ error) {
	for began := time.Now(); ; {
		rejections := v.filling.rejections.Load()
		if spoiled := v.filling.spoiled.Load(); spoiled != nil {
			return nil, false, *spoiled
		}
		if stored, ok := v.Store.Files(v.Key); ok {
			opened, err := fill.OpenData(stored.DataPath, file.blob.Path)
			return opened, true, err
		}
		if progress := v.Filler.Progress(v.Key); progress != nil {
			opened, err := progress.Open(ctx, file.filled(), offset, length)
			whole := progress.IsWhole(file.filled())
			if err == nil && (!whole || !v.hasDigest(file)) {
				v.filling.served.Store(true)
			}
			if err == nil && v.filling.rejections.Load() != rejections {
				_ = opened.Close()
			} else if !errors.Is(err, fill.ErrTryEnded) {
				return opened, whole, err
			}
		}
		v.keepFilling()
		if err := cmp.Or(v.hopeless(began), clock.Sleep(ctx, betweenTries)); err != nil {
			return nil, false, err
		}
	}
}

// hopeless returns why a read that began at some time should wait no longer, or nil.
func (v *view) hopeless(began time.Time) error {
	if last := v.filling.lastFailure.Load(); last != nil && last.at.After(began) {
		if !fault.Is(last.err, fault.NodeOnly) || last.at.Sub(began) >= v.Patience {
			return last.err
		}
	} else if time.Since(began) >= v.Patience {
		// No fill has failed, so none may be running either, as while a damaged entry waits for its repair.
		if snapshot, _ := v.Store.Snapshot(v.Key); snapshot.State == store.Failed {
			return snapshot.Err
		}
	}
	return nil
}

func (v *view) hasDigest(file *node) bool {
	return file.blob.Digest != "" || slices.ContainsFunc(v.pods(), func(pod origin.Pod) bool { return pod.Item.SHA256 != "" })
}

// Rejected is the Filler's. A view that has served any of the bad bytes serves no more, because the kernel would mix
// them with the good ones. Its pods get an event, and new pods get a new view.
func (s *Service) Rejected(key content.Key, cause error) {
	var err error = fault.New(v1alpha1.ReasonCacheDamaged,
		"the pod may have read wrong bytes, so its reads now fail; replace the pod: %v", cause)
	for value := range s.streamed.Range {
		v := value.(*view)
		if v.Key != key {
			continue
		}
		if v.filling.rejections.Add(1); v.filling.served.Load() {
			v.filling.spoiled.Store(&err)
			v.report(nil, err)
			s.forget(v)
		}
	}
}

// readArrived is read for a Streaming item.
func (v *view) readArrived(file *node, offset int64, buf []byte, reply *fusemount.Reply) error {
	opened, _, err := v.openArrived(v.lifetime, file, offset, int64(len(buf)))
	if err != nil {
		return err
	}
	defer opened.Close()
	if len(buf) >= minSplice && reply.Splice([]fusemount.Extent{{FD: int(opened.Fd()), Offset: offset, Length: len(buf)}}) {
		return nil
	}
	_, err = opened.ReadAt(buf, offset)
	return err
}

// OpenWhole waits for the first byte of a file that has a digest. Unless a manifest is known, that is the wait for all of
// it, which the first read would have anyway. Waiting here instead lets the kernel read the file with no help.
func (f files) OpenWhole(interrupted context.Context, id uint64) *os.File {
	_, file, status := f.node(id)
	if !status.Ok() || file.blob == nil || file.blob.Size == 0 {
		return nil
	}
	_, stored := f.Store.Files(f.Key)
	progress := f.Filler.Progress(f.Key)
	if !stored && (progress == nil || !f.hasDigest(file) && !progress.IsWhole(file.filled())) {
		return nil
	}
	ctx, cancel := context.WithCancel(interrupted)
	defer cancel()
	defer context.AfterFunc(f.lifetime, cancel)()
	opened, whole, err := f.openArrived(ctx, file, 0, 1)
	if err != nil || !whole { // The first read reports the error.
		_ = opened.Close()
		return nil
	}
	return opened
}
