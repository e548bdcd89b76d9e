// Package ondemand shows an item as ordinary files before it is fetched. Reads come through FUSE.
// Those of an OnDemand item are served a page at a time from the store, or else from a peer or the source.
// Those of a Streaming item are served from its download.
//
// Reads are not cancelled when the agent stops. They must stay unanswered, so that the next agent can serve them.
package ondemand

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/go-logr/logr"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/agent/fusemount"
	"github.com/jobcache/jobcache/agent/keeper"
	"github.com/jobcache/jobcache/agent/metrics"
	"github.com/jobcache/jobcache/agent/mount"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// DefaultPatience outlasts the restart of a server or of the controller.
const DefaultPatience = 30 * time.Second

const mountsDir = "mounts"

// Broker is the controller.
type Broker interface {
	Access(context.Context, brokerapi.AccessRequest) (brokerapi.Access, error)
	ReadFailed(context.Context, brokerapi.ReadFailure) error
}

// Service is a node's FUSE mounts.
type Service struct {
	// Dir is shared with the keeper. Mounts made in it must stay in this process's namespace. If it is empty, FUSE is off.
	Dir     string
	Store   *store.Store
	Broker  Broker
	Open    origin.Opener
	Budget  *budget.Budget
	Metrics *metrics.Metrics
	Log     logr.Logger
	// Filler fills Streaming items. Peers is nil if they are turned off.
	Filler *fill.Filler
	Peers  *peer.Node
	// Patience is how long a fetch is tried again. A response may stall for half as long.
	Patience time.Duration

	fds   keeper.FDStore
	pages download.Pages
	// streamed has each *view of a Streaming item as a key, those of earlier agents too.
	streamed sync.Map
	// holds is the store's, as of the last Mount or Prune. With this copy, a read never takes the store's lock.
	holds atomic.Pointer[[]store.Hold]

	mu sync.Mutex
	// mounts has the views from whose paths pods' volumes are copied. Those of an earlier agent went with its namespace,
	// so its views serve only the pods that have them already.
	mounts map[viewID]*view
}

// Start takes over the mounts that the keeper holds, and gives it ours. The keeper need not be running yet.
// ctx must outlast every call of Mount.
func (s *Service) Start(ctx context.Context) error {
	if s.Dir == "" {
		return nil
	}
	dir := filepath.Join(s.Dir, mountsDir)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	stale, err := os.ReadDir(dir)
	for _, point := range stale {
		err = errors.Join(err, mount.Detach(filepath.Join(dir, point.Name())))
	}
	if err != nil {
		return err
	}
	s.mounts, s.Filler.Rejected = map[viewID]*view{}, s.Rejected
	s.pages.Cache = func(key content.Key) download.PageCache { return s.Store.Pages(key) }
	if s.Peers != nil {
		s.Peers.Pages = &s.pages
	}
	s.holds.Store(new(s.Store.Holds()))
	s.fds.Received = func(c *keeper.Connection) {
		go func() {
			if err := s.resume(c); err != nil {
				s.Log.Error(err, "An on-demand mount cannot be taken over", "id", c.ID)
			}
		}()
	}
	go s.fds.Join(logr.NewContext(ctx, s.Log), s.Dir)
	go func() {
		for clock.Sleep(ctx, 10*time.Second) == nil { // Some holds end without an unpublish.
			s.Prune()
		}
	}()
	return nil
}

// resume serves an earlier agent's mount. If the mount's state cannot be read, each request is answered with EIO,
// since a reader that gets no answer cannot be killed.
func (s *Service) resume(c *keeper.Connection) error {
	var state viewState
	unusable := fmt.Errorf("the mount has format %d, of a newer jobcache; replace its pods", c.Format)
	if c.Understood() {
		unusable = json.Unmarshal(c.State, &state)
	}
	session := fusemount.Session{Device: c.Files[0]}
	if len(c.Files) > 1 {
		session.Marker = c.Files[1]
	}
	for {
		files := s.newView(state)
		files.unusable = unusable
		if state.Streaming && len(c.Files) > 2 {
			files.filling.listing = c.Files[2]
			files.filling.served.Store(true)
			files.keepFilling()
		}
		err := session.Resume(files, s.Log)
		if errno, _ := errors.AsType[syscall.Errno](err); !errno.Temporary() && errno != syscall.ENOMEM {
			return err
		}
		files.stop()
		s.Log.Error(err, "An on-demand mount cannot be taken over yet",
			"namespace", state.Namespace, "jobCache", state.JobCache, "key", state.Key)
		time.Sleep(2 * time.Second)
	}
}

// CanStream reports whether Streaming items can be mounted before they are whole.
func (s *Service) CanStream() bool { return s.Dir != "" && fusemount.Available() }

// Mount returns a path at which an item is mounted, to be bound into a volume. The claim's hold must have the item.
func (s *Service) Mount(claim brokerapi.Claim, item content.Item) (_ string, err error) {
	if s.Dir == "" {
		return "", fault.New(fault.InvalidSpec,
			"item %q: fetchPolicy OnDemand is turned off; use Eager, or set the chart's onDemand.enabled", item.Name)
	}
	id := viewID{Namespace: claim.Namespace, JobCache: claim.JobCache, Key: item.Key}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.holds.Store(new(s.Store.Holds()))
	if v := s.mounts[id]; v != nil && v.filling.completed.Load() && !s.isStored(item.Key) {
		s.detachLocked(v) // The entry was lost since, perhaps to damage, and the kernel may still have its files.
	} else if v != nil {
		if v.Streaming {
			v.keepFilling()
		}
		return v.path, nil
	}
	state := viewState{viewID: id, IsDir: item.Kind == content.Directory, Streaming: item.Streaming, Mounted: time.Now().Unix()}
	var listing []*os.File
	if item.Streaming {
		file, err := s.copyListing(item.Key)
		if err != nil {
			return "", err
		}
		defer func() {
			if err != nil {
				_ = file.Close()
			}
		}()
		listing = append(listing, file)
	}
	return s.mountLocked(state, item.Name, listing)
}

func (s *Service) isStored(key content.Key) bool {
	_, stored := s.Store.Files(key)
	return stored
}

// mountLocked makes a new view. listing has one file if the item is Streaming.
func (s *Service) mountLocked(state viewState, item string, listing []*os.File) (string, error) {
	name := rand.Text()
	path := filepath.Join(s.Dir, mountsDir, name)
	var err error
	if state.IsDir {
		err = os.Mkdir(path, 0o700)
	} else {
		err = os.WriteFile(path, nil, 0o600)
	}
	if err != nil {
		return "", err
	}
	files := s.newView(state)
	files.path = path
	if state.Streaming {
		files.filling.listing = listing[0]
		files.keepFilling()
	}
	logger := s.Log.WithValues("namespace", state.Namespace, "jobCache", state.JobCache, "item", item)
	session, err := fusemount.Mount(path, fusemount.Options{IsDir: state.IsDir, Passthrough: state.Streaming}, files, logger)
	if err != nil {
		files.stop()
		return "", errors.Join(fmt.Errorf("item %q: %w", item, err), mount.Detach(path))
	}
	s.mounts[state.viewID] = files.view
	encoded, err := json.Marshal(state)
	s.fds.Add(name, encoded, append([]*os.File{session.Device, session.Marker}, listing...)...)
	return path, err
}

// Prune unmounts the views that no hold has any more. It waits for no read.
func (s *Service) Prune() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.Dir == "" {
		return
	}
	holds := s.Store.Holds()
	s.holds.Store(&holds)
	for id, v := range s.mounts {
		if len(id.podsAmong(holds)) == 0 {
			s.detachLocked(v)
		}
	}
}

// Retire gives new pods new mounts of an entry, because the kernel may have cached damaged pages in the present ones.
func (s *Service) Retire(key content.Key) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, v := range s.mounts {
		if id.Key == key {
			s.detachLocked(v)
		}
	}
}

// forget keeps new pods from getting a mount whose connection has ended, for example because it was aborted.
func (s *Service) forget(v *view) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.mounts[v.viewID] == v {
		s.detachLocked(v)
	}
}

func (s *Service) detachLocked(v *view) {
	delete(s.mounts, v.viewID)
	if err := mount.Detach(v.path); err != nil {
		s.Log.Error(err, "An unused on-demand mount stays until the agent restarts",
			"namespace", v.Namespace, "jobCache", v.JobCache, "key", v.Key)
	}
}
