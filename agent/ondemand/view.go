package ondemand

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
)

// reportInterval is the least time between two events for one view and reason.
const reportInterval = 10 * time.Second

// connections is how many a mount begins with. Readers come in bursts, which are over before a search for more is.
const connections = 64

// viewID says which pods share a mount, and so the kernel's cache, credentials and events.
// Pages on disk are shared by key alone.
type viewID struct {
	Namespace string      `json:"namespace"`
	JobCache  string      `json:"jobCache"`
	Key       content.Key `json:"key"`
}

// viewState is what the keeper holds for the next agent.
type viewState struct {
	viewID
	IsDir     bool `json:"isDir"`
	Streaming bool `json:"streaming,omitempty"`
	// Mounted, in Unix seconds, is the modification time of files and directories that have none at the source.
	Mounted int64 `json:"mounted"`
}

// view is one FUSE mount of one item.
type view struct {
	*Service
	viewState
	// path is empty for a mount of an earlier agent. unusable, if set, fails every request.
	path     string
	unusable error

	// An OnDemand item has cache, reader and streams, and a Streaming one has filling.
	cache   pages.Handle
	reader  *download.PageReader
	streams streams
	filling filling
	// lifetime ends at stop, and with it the requests that are still being tried.
	lifetime context.Context
	stop     context.CancelFunc

	tree    atomic.Pointer[tree]
	loading sync.Mutex

	reporting sync.Mutex
	reported  map[fault.Reason]time.Time
}

func (s *Service) newView(state viewState) files {
	v := &view{Service: s, viewState: state, reported: map[fault.Reason]time.Time{}}
	v.lifetime, v.stop = context.WithCancel(logr.NewContext(context.Background(), s.Log))
	if v.Streaming {
		s.streamed.Store(v, nil)
		context.AfterFunc(v.lifetime, func() { s.streamed.Delete(v) })
	} else {
		v.preparePages()
	}
	return files{fuse.NewDefaultRawFileSystem(), v}
}

func (v *view) preparePages() {
	s := v.Service
	v.cache = s.Store.Pages(v.Key)
	access := &origin.SharedAccess{Access: s.Broker.Access, Open: s.Open, Pods: v.pods, Timeout: s.Patience / 2}
	user := &budget.User{Tenant: v.Namespace}
	v.reader = &download.PageReader{
		Lifetime: v.lifetime, Pages: &s.pages, Key: v.Key, Cache: v.cache, ReadAhead: s.Budget.ReadAhead.Share(user), Patience: s.Patience,
		Origin: origin.New(origin.Config{
			Connect: access.Connect, RenewAfter: time.Minute, Budget: s.Budget, Received: s.Metrics.ReceivedOnDemand,
			User: user, Connections: connections,
			// A reader cannot be killed while it waits, so it gets less time than a fill does.
			Timeouts: origin.Timeouts{FirstByte: 10 * s.Patience, Stall: s.Patience / 2},
		}),
	}
	if s.Peers != nil && v.Key != "" {
		v.reader.Peers = s.Peers.NewPageClient(v.lifetime, v.Key, v.claims, s.Metrics.ReceivedPagesFromPeer)
	}
}

// openListing returns the item's listing, and a directory on its disk if that is known. The caller calls done.
func (v *view) openListing() (packed *os.File, dir *spill.Dir, done func(), err error) {
	if v.Streaming {
		if disk, known := v.Store.TempDir(v.Key); known {
			dir = spill.Unnamed(disk)
		}
		return v.filling.listing, dir, func() {}, nil
	}
	if packed, err = v.cache.Listing(); err != nil {
		return nil, nil, nil, err
	}
	return packed, spill.Unnamed(filepath.Dir(packed.Name())), func() { _ = packed.Close() }, nil
}

func (v *view) loadTree() (*tree, error) {
	if t := v.tree.Load(); t != nil {
		return t, nil
	}
	if v.unusable != nil {
		return nil, v.unusable
	}
	v.loading.Lock()
	defer v.loading.Unlock()
	if t := v.tree.Load(); t != nil {
		return t, nil
	}
	packed, dir, done, err := v.openListing()
	if err != nil {
		return nil, err
	}
	defer done()
	info, err := packed.Stat()
	if err != nil {
		return nil, err
	}
	blobs := listing.Read(io.NewSectionReader(packed, 0, info.Size()))
	t, err := newTree(dir, blobs, v.IsDir)
	if _, diskFailed := errors.AsType[*fs.PathError](err); diskFailed { // Running pods must read on when the disk is full.
		t, err = newTree(nil, blobs, v.IsDir)
	}
	if err != nil {
		return nil, err
	}
	v.tree.Store(t)
	return t, nil
}

func (v *view) closeTree() {
	v.loading.Lock()
	defer v.loading.Unlock()
	if t := v.tree.Load(); t != nil {
		t.close()
	}
}

// podsAmong returns the pods whose holds have the view.
func (id viewID) podsAmong(holds []store.Hold) (pods []origin.Pod) {
	for _, hold := range holds {
		at := slices.IndexFunc(hold.Revision.Items, func(item content.Item) bool { return item.Key == id.Key })
		if at >= 0 && hold.Claim.Namespace == id.Namespace && hold.Claim.JobCache == id.JobCache {
			pods = append(pods, origin.Pod{Claim: hold.Claim, Hold: hold.ID, Revision: hold.Revision.ID, Item: hold.Revision.Items[at]})
		}
	}
	return pods
}

func (v *view) pods() []origin.Pod { return v.podsAmong(*v.holds.Load()) }

func (v *view) claims() (claims []brokerapi.Claim) {
	for _, pod := range v.pods() {
		claims = append(claims, pod.Claim)
	}
	return claims
}

// report tells all of the view's pods why a read failed, since a request does not say which pod made it.
func (v *view) report(file *node, err error) {
	reason := fault.ReasonOf(err).Public()
	v.reporting.Lock()
	defer v.reporting.Unlock()
	if time.Since(v.reported[reason]) < reportInterval {
		return
	}
	v.reported[reason] = time.Now()
	if file != nil && v.IsDir {
		err = fmt.Errorf("file %q: %w", file.blob.Path, err)
	}
	pods, logger := v.pods(), v.Log.WithValues("namespace", v.Namespace, "jobCache", v.JobCache, "key", v.Key)
	if len(pods) > 0 {
		logger = logger.WithValues("item", pods[0].Item.Name)
	}
	logger.Error(err, "A pod's read failed")
	go func() {
		for _, pod := range pods {
			message := fmt.Sprintf("item %q: %v", pod.Item.Name, err)
			failure := brokerapi.ReadFailure{Claim: pod.Claim, Key: v.Key, Reason: reason, Message: message}
			if err := v.Broker.ReadFailed(context.Background(), failure); err != nil {
				logger.V(2).Info("Could not tell a pod of a failed read", "pod", pod.Claim.Pod, "error", err)
			}
		}
	}()
}
