package swarm

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/jobcache/jobcache/agent/fetch"
	"github.com/jobcache/jobcache/agent/metrics"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
)

// Options configure an Agent.
type Options struct {
	Controller Controller
	Dir        string
	Capacity   int64
	// Listener is where it serves its peers. Without one, they are turned off.
	Listener net.Listener
	Beat     time.Duration
}

// Agent is a node's cache, and what fills it.
type Agent struct {
	Store   *store.Store
	Metrics *prometheus.Registry

	controller Controller
	fetcher    *fetch.Fetcher
	stop       func() error
}

// Start starts an agent, which the caller must Close.
func Start(options Options) (*Agent, error) {
	network, err := source.NewNetwork(source.Policy{})
	if err != nil {
		return nil, err
	}
	a := &Agent{Metrics: prometheus.NewRegistry(), controller: options.Controller, stop: func() error { return nil }}
	if a.Store, err = store.Open(store.Config{Disks: []store.Disk{{Path: options.Dir, Capacity: store.Bytes(options.Capacity)}}}); err != nil {
		return nil, err
	}
	counts := metrics.New(a.Metrics, a.Store.Stats)
	a.fetcher = &fetch.Fetcher{Broker: a.controller, Network: network, Metrics: counts}
	if options.Listener != nil {
		a.fetcher.Peers = peer.New(a.controller, a.Store, counts.SentToPeer)
		a.fetcher.Peers.Beat = options.Beat
		ctx, cancel := context.WithCancel(context.Background())
		served := make(chan error, 1)
		go func() { served <- a.fetcher.Peers.Serve(ctx, options.Listener) }()
		a.stop = func() error { cancel(); return <-served }
	}
	return a, nil
}

// Get holds an entry, fetching it if need be, and returns its path.
func (a *Agent) Get(ctx context.Context, entry content.Entry) (string, error) {
	hold := store.Hold{ID: string(entry.Key), Revision: content.Revision{Items: []content.Item{{Entry: entry, Name: "item"}}, Retention: time.Hour}}
	lease, err := a.Store.Acquire(ctx, hold, a.fetcher.For(brokerapi.Claim{}))
	if errors.Is(err, store.ErrClosed) || errors.Is(err, store.ErrReleased) { // It has died, or is still fetching.
		return "", err
	}
	_, reportErr := a.controller.Report(ctx, Status{Key: entry.Key, Ready: err == nil})
	if err := errors.Join(err, reportErr); err != nil {
		return "", err
	}
	return lease.Entries[0].Path, nil
}

// Close stops the agent, and tells nobody.
func (a *Agent) Close() error { return errors.Join(a.stop(), a.Store.Close()) }
