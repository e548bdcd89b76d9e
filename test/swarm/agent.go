package swarm

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/agent/metrics"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/agent/scrub"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// Options configure an Agent.
type Options struct {
	Controller Controller
	Dir        string
	Capacity   int64
	// Listener is where it serves its peers. Without one, they are turned off.
	Listener net.Listener
	// Timeouts, if set, replace those for peers.
	Timeouts *peer.Timeouts
	// ScrubInterval, if set, turns on the scrub.
	ScrubInterval time.Duration
}

// Agent is a node's cache, and what fills it.
type Agent struct {
	Store   *store.Store
	Filler  *fill.Filler
	Metrics *prometheus.Registry

	controller Controller
	stop       context.CancelFunc
	running    errgroup.Group
}

// Start starts an agent, which the caller must Close.
func Start(options Options) (*Agent, error) {
	network, err := source.NewNetwork(source.Policy{})
	if err != nil {
		return nil, err
	}
	a := &Agent{Metrics: prometheus.NewRegistry(), controller: options.Controller}
	disks := []store.Disk{{Path: options.Dir, Capacity: amount.Bytes(options.Capacity)}}
	a.Store, err = store.Open(store.Config{Disks: disks})
	if err != nil {
		return nil, err
	}
	counts := metrics.New(a.Metrics, a.Store.Stats)
	a.Filler = &fill.Filler{Broker: a.controller, Open: schemes.Opener(network), Budget: budget.New(budget.Machine{}, 0), Metrics: counts}
	var ctx context.Context
	ctx, a.stop = context.WithCancel(context.Background())
	if options.Listener != nil {
		a.Filler.Peers = peer.New(a.controller, a.Store, a.Filler.Budget, counts.SentToPeer)
		if options.Timeouts != nil {
			a.Filler.Peers.Timeouts = *options.Timeouts
		}
		a.running.Go(func() error { return a.Filler.Peers.Serve(ctx, options.Listener) })
	}
	if options.ScrubInterval > 0 {
		scrubber := &scrub.Scrubber{
			Interval: options.ScrubInterval, Store: a.Store, Filler: a.Filler, Broker: a.controller, Metrics: counts,
		}
		a.running.Go(func() error { return scrubber.Run(ctx) })
	}
	return a, nil
}

// Get holds an entry, fetching it if need be, and returns its path.
func (a *Agent) Get(ctx context.Context, entry content.Entry) (string, error) {
	revision := content.Revision{Items: []content.Item{{Entry: entry, Name: "item"}}, Retention: time.Hour}
	hold := store.Hold{ID: string(entry.Key), Revision: revision}
	lease, err := a.Store.Acquire(ctx, hold, a.Filler.For(brokerapi.Claim{}))
	if errors.Is(err, store.ErrClosed) || errors.Is(err, store.ErrReleased) { // It has died, or is still fetching.
		return "", err
	}
	snapshot, _ := a.Store.Snapshot(entry.Key)
	_, reportErr := a.controller.Report(ctx, Status{Key: entry.Key, Ready: err == nil, ManifestDigest: snapshot.ManifestDigest})
	if err := errors.Join(err, reportErr); err != nil {
		return "", err
	}
	return lease.Entries[0].Path, nil
}

// Close stops the agent without telling the broker, as a crash would.
func (a *Agent) Close() error {
	a.stop()
	return errors.Join(a.running.Wait(), a.Store.Close())
}
