package addresses

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

const (
	pageSize    = 500
	relistPause = 2 * time.Second
)

// watcher keeps a table up to date with the API server. It is not an informer, because an informer holds every pod of
// the cluster in memory while it lists them. A watcher holds one page at a time.
type watcher struct {
	newList func() client.ObjectList
	// resourceVersion is the resource version of the last list.
	resourceVersion string

	mu    sync.RWMutex
	table *table
	// current is false while the watch is broken, so that the table may be out of date.
	current bool
}

// run keeps the table up to date until ctx ends.
func (w *watcher) run(ctx context.Context, api client.WithWatch) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		var err error
		if !w.isCurrent() {
			err = w.list(ctx, api)
		}
		if err == nil {
			err = w.follow(ctx, api)
		}
		w.setCurrent(false)
		if ctx.Err() == nil && !apierrors.IsResourceExpired(err) {
			log.FromContext(ctx).Error(err, "Lost track of the cluster's addresses; listing them again")
		}
	}, relistPause)
}

// list brings the table up to date once.
func (w *watcher) list(ctx context.Context, api client.Reader) error {
	seen := map[owner]bool{}
	for next, more := "", true; more; more = next != "" {
		page := w.newList()
		if err := api.List(ctx, page, client.Limit(pageSize), client.Continue(next)); err != nil {
			return err
		}
		err := meta.EachListItem(page, func(item runtime.Object) error {
			object := item.(client.Object)
			seen[ownerOf(object)] = true
			w.set(ownerOf(object), prefixesOf(object))
			return nil
		})
		if err != nil {
			return err
		}
		next, w.resourceVersion = page.GetContinue(), page.GetResourceVersion()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for holder := range w.table.byOwner {
		if !seen[holder] {
			w.table.set(holder, nil, time.Now())
		}
	}
	w.current = true
	return nil
}

// follow applies the changes since the last list. It returns when the watch cannot be resumed.
func (w *watcher) follow(ctx context.Context, api client.WithWatch) error {
	changes, err := watchtools.NewRetryWatcherWithContext(ctx, w.resourceVersion, &cache.ListWatch{
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			opened, err := api.Watch(ctx, w.newList(), &client.ListOptions{Raw: &options})
			w.setCurrent(err == nil)
			return opened, err
		},
	})
	if err != nil {
		return err
	}
	defer changes.Stop()
	for change := range changes.ResultChan() {
		switch object, _ := change.Object.(client.Object); change.Type {
		case watch.Added, watch.Modified:
			w.set(ownerOf(object), prefixesOf(object))
		case watch.Deleted:
			w.set(ownerOf(object), nil)
		case watch.Error:
			return apierrors.FromObject(change.Object)
		}
	}
	return errors.New("the watch has ended")
}

func (w *watcher) set(holder owner, prefixes []netip.Prefix) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.table.set(holder, prefixes, time.Now())
}

func (w *watcher) setCurrent(current bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.current = current
}

func (w *watcher) isCurrent() bool {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.current
}

func (w *watcher) owners(addr netip.Addr) []owner {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.table.owners(addr)
}

func (w *watcher) podCIDR(addr netip.Addr) (cidr netip.Prefix, node string) {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.table.podCIDR(addr)
}

func (w *watcher) hasPodIn(node string, cidr netip.Prefix) bool {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.table.hasPodIn(node, cidr)
}

func (w *watcher) justReleased(addr netip.Addr) bool {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.table.justReleased(addr, time.Now())
}

func (w *watcher) ranges() (ranges []netip.Prefix) {
	w.mu.RLock()
	defer w.mu.RUnlock()
	for prefix := range w.table.ranges {
		ranges = append(ranges, prefix)
	}
	return ranges
}
