// Package agent wires the node agent's parts together.
package agent

import (
	"context"
	"errors"
	"net"
	"net/http"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/log"
	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/jobcache/jobcache/agent/brokerclient"
	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/csi"
	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/agent/fusemount"
	"github.com/jobcache/jobcache/agent/localize"
	"github.com/jobcache/jobcache/agent/metrics"
	"github.com/jobcache/jobcache/agent/mount"
	"github.com/jobcache/jobcache/agent/ondemand"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/agent/prefetch"
	"github.com/jobcache/jobcache/agent/report"
	"github.com/jobcache/jobcache/agent/scrub"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/agent/taint"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// Options configure the agent.
type Options struct {
	NodeName string
	// PodUID is the agent's own. It shows whether KubeletDir is right.
	PodUID     string
	KubeletDir string
	// KeeperDir is empty if FUSE is off.
	KeeperDir string

	Disks                   []store.Disk
	MinFree                 amount.Amount
	Retention, MaxRetention time.Duration
	// ScrubInterval is how often each entry's bytes are checked. If it is 0, they never are.
	ScrubInterval time.Duration
	Network       *source.Network
	Budget        *budget.Budget

	BrokerURL, BrokerTokenFile string
	// PeerAddress is where to serve other agents. If it is empty, this one neither gives nor takes.
	PeerAddress string
	// MetricsAddress and ProbeAddress are "0" for none.
	MetricsAddress, ProbeAddress string
	MetricsByNamespace           bool
}

// Run runs the agent until ctx ends. Mounts stay as they are.
func Run(ctx context.Context, restConfig *rest.Config, options Options) (err error) {
	if err := errors.Join(csi.CheckKubeletDir(options.KubeletDir, options.PodUID), mount.Supported()); err != nil {
		return err
	}
	if err := csi.CheckRuntime(options.KubeletDir, options.PodUID); err != nil {
		return err
	}
	syscall.Umask(0o022) // Any UID must be able to read what we write.
	mgr, err := newManager(restConfig, options)
	if err != nil {
		return err
	}
	entries := &report.Entries{NodeName: options.NodeName}
	var counts *metrics.Metrics // They are made from the store, before it has any fill.
	cache, err := store.Open(store.Config{
		Disks: options.Disks, MinFree: options.MinFree, Retention: options.Retention, MaxRetention: options.MaxRetention,
		Log: log.FromContext(ctx).WithName("store"), Changed: entries.Changed, Label: store.LabelForPods(),
		Scale: options.Budget.Scale, Flushed: func(took time.Duration) { counts.Spent(stage.Flushing, took) },
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cache.Close()) }()
	entries.Store = cache

	counts = metrics.New(ctrlmetrics.Registry, cache.Stats)
	broker := &brokerclient.Client{URL: options.BrokerURL, TokenFile: options.BrokerTokenFile, CABundle: caBundle(mgr.GetAPIReader())}
	open := schemes.Opener(options.Network.WithLocator(brokerclient.NewLocator(broker)))
	filler := &fill.Filler{Broker: broker, Open: open, Budget: options.Budget, Metrics: counts}
	if options.PeerAddress != "" {
		filler.Peers = peer.New(broker, cache, options.Budget, counts.SentToPeer)
	}
	entries.Requested = (&prefetch.Prefetcher{Lifetime: ctx, Store: cache, Broker: broker, Fill: filler.For}).Request
	onDemand := &ondemand.Service{
		Dir: options.KeeperDir, Store: cache, Broker: broker, Open: open, Budget: filler.Budget, Metrics: counts,
		Log: log.FromContext(ctx).WithName("ondemand"), Patience: ondemand.DefaultPatience, Filler: filler, Peers: filler.Peers,
	}
	// The keeper must get the mounts that are made while the CSI server stops.
	untilReturn, leaveKeeper := context.WithCancel(context.WithoutCancel(ctx))
	defer leaveKeeper()
	localizer := &localize.Localizer{Store: cache, Broker: broker, Fill: filler.For, OnDemand: onDemand, Metrics: counts, IDMappableFUSE: fusemount.IDMappable()}
	whole := &report.Node{NodeName: options.NodeName, Store: cache, Waiting: localizer.Waiting, Client: mgr.GetClient()}
	registered := make(chan struct{})
	server := &csi.Server{
		NodeName: options.NodeName, KubeletDir: options.KubeletDir, Registered: func() { close(registered) },
		Localizer: localizer,
	}
	err = errors.Join(
		onDemand.Start(untilReturn),
		entries.Setup(mgr),
		mgr.Add(whole),
		ctrlmetrics.Registry.Register(metrics.Usage{
			Status: whole.Status, LongestWait: localizer.LongestWait, ByNamespace: options.MetricsByNamespace,
		}),
		taint.Setup(mgr, registered),
		mgr.Add(&report.Disks{
			NodeName: options.NodeName, Stats: cache.Stats, Client: mgr.GetClient(),
			Events: mgr.GetEventRecorder("jobcache-agent"),
		}),
		mgr.AddHealthzCheck("ping", healthz.Ping),
		mgr.AddReadyzCheck("registered", closed(registered, "kubelet has not registered the driver yet")),
	)
	if err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	if filler.Peers != nil {
		listener, err := net.Listen("tcp", options.PeerAddress)
		if err != nil {
			return err
		}
		group.Go(func() error { return filler.Peers.Serve(ctx, listener) })
	}
	group.Go(func() error { return cache.Run(ctx) })
	group.Go(func() error { refreshQuotas(ctx, cache, broker); return nil })
	scrubber := &scrub.Scrubber{
		Interval: options.ScrubInterval, Store: cache, Filler: filler, Broker: broker, Metrics: counts,
		PagesDamaged: onDemand.Retire,
	}
	group.Go(func() error { return scrubber.Run(log.IntoContext(ctx, log.FromContext(ctx).WithName("scrub"))) })
	group.Go(func() error { return server.Run(ctx) })
	group.Go(func() error { return mgr.Start(ctx) })
	return group.Wait()
}

func closed(done <-chan struct{}, otherwise string) healthz.Checker {
	return func(*http.Request) error {
		select {
		case <-done:
			return nil
		default:
			return errors.New(otherwise)
		}
	}
}
