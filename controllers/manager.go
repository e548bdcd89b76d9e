// Package controllers wires the controller's parts into one manager.
package controllers

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/broker"
	"github.com/jobcache/jobcache/controllers/certificate"
	"github.com/jobcache/jobcache/controllers/collect"
	"github.com/jobcache/jobcache/controllers/identity"
	"github.com/jobcache/jobcache/controllers/inject"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/peers"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/placement"
	"github.com/jobcache/jobcache/controllers/prefetch"
	"github.com/jobcache/jobcache/controllers/quota"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/controllers/share"
	"github.com/jobcache/jobcache/controllers/status"
	"github.com/jobcache/jobcache/controllers/validate"
	"github.com/jobcache/jobcache/internal/addresses"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/inventory"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// Lease is the name of the leader's lease.
const Lease = "jobcache-controller"

// Options configure the controller.
type Options struct {
	// Namespace is the controller's own, and the agents'.
	Namespace string
	// Host is the name under which the webhook and the broker are dialled.
	Host string
	// BindHost and Port are where they listen.
	BindHost string
	Port     int
	// MetricsAddress and ProbeAddress are "0" for none.
	MetricsAddress, ProbeAddress string

	Network *source.Network
	// SourceNamespaces are those whose pods and Services every tenant may reach.
	SourceNamespaces []string
	// Endpoints are the default servers of some schemes.
	Endpoints schemes.Endpoints
	// Identity says which clouds items may reach with a serviceAccountName.
	Identity identity.Config
	Runtimes inject.Runtimes
	// BaseURI, Retention and StaleIfError apply to a JobCache that sets none.
	BaseURI      string
	Retention    time.Duration
	StaleIfError time.Duration
	// MaxRetention, if set, caps a JobCache's retention.
	MaxRetention time.Duration
	// NamespaceQuota applies to a namespace that has no quota of its own.
	NamespaceQuota amount.Quota
	// Launchers come before the built-in ones.
	Launchers []job.Launcher
	// NoOnDemand refuses items with that policy.
	NoOnDemand bool
	// RevisionGrace is how long an unused revision is kept.
	RevisionGrace time.Duration
}

// Scheme has the kinds that the controller uses.
func Scheme() (*runtime.Scheme, error) {
	scheme := runtime.NewScheme()
	return scheme, errors.Join(clientgoscheme.AddToScheme(scheme), v1alpha1.AddToScheme(scheme))
}

// Run runs one replica until ctx ends.
func Run(ctx context.Context, restConfig *rest.Config, options Options) error {
	scheme, err := Scheme()
	if err != nil {
		return err
	}
	watched, err := cacheOptions(options.Namespace)
	if err != nil {
		return err
	}
	rotator := &certificate.Rotator{Host: options.Host}
	mgr, err := manager.New(restConfig, manager.Options{
		Scheme: scheme, Cache: watched,
		LeaderElection: true, LeaderElectionID: Lease, LeaderElectionNamespace: options.Namespace,
		LeaderElectionReleaseOnCancel: true,
		Metrics:                       metricsserver.Options{BindAddress: options.MetricsAddress},
		HealthProbeBindAddress:        options.ProbeAddress,
		// Tests run two replicas in one process.
		Controller: config.Controller{SkipNameValidation: new(true)},
		WebhookServer: webhook.NewServer(webhook.Options{
			Host: options.BindHost, Port: options.Port,
			TLSOpts: []func(*tls.Config){func(c *tls.Config) { c.GetCertificate = rotator.Get }},
		}),
	})
	if err != nil {
		return err
	}
	c := kube.Client{Client: mgr.GetClient(), Live: mgr.GetAPIReader(), Namespace: options.Namespace}
	rotator.Client = c
	err = errors.Join(
		mgr.Add(rotator),
		mgr.AddHealthzCheck("ping", healthz.Ping),
		mgr.AddReadyzCheck("certificate", rotator.Ready),
		mgr.AddReadyzCheck("cache", cacheSynced(mgr)),
		addControllers(ctx, mgr, c, rotator, options),
	)
	if err != nil {
		return err
	}
	return mgr.Start(ctx)
}

func addControllers(
	ctx context.Context, mgr manager.Manager, c kube.Client, rotator *certificate.Rotator, options Options,
) error {
	launchers, err := job.NewLaunchers(options.Launchers)
	if err != nil {
		return err
	}
	indexer := mgr.GetFieldIndexer()
	revisions, err := revision.NewStore(ctx, c, indexer)
	// Every replica reads these, so start their informers here rather than in the controllers that only the leader
	// runs.
	_, informerErr := mgr.GetCache().GetInformer(ctx, &v1alpha1.JobCache{})
	_, namespacesErr := mgr.GetCache().GetInformer(ctx, &corev1.Namespace{})
	tracker, trackerErr := peers.Watch(ctx, mgr.GetCache(), c)
	err = errors.Join(err, informerErr, namespacesErr, trackerErr,
		launchers.Index(ctx, indexer), pin.Index(ctx, indexer), inventory.Index(ctx, indexer), prefetch.Index(ctx, indexer))
	if err != nil {
		return err
	}

	uncached, err := client.NewWithWatch(mgr.GetConfig(), client.Options{Scheme: mgr.GetScheme(), Mapper: mgr.GetRESTMapper()})
	if err != nil {
		return err
	}
	addressIndex, err := addresses.Watch(ctx, uncached, options.SourceNamespaces)
	if err != nil {
		return fmt.Errorf("listing the cluster's addresses: %w", err)
	}

	exchanger, err := identity.New(options.Identity, c, options.Network)
	if err != nil {
		return err
	}

	events := mgr.GetEventRecorder("jobcache")
	resolver := &revision.Resolver{
		Client: c, Network: options.Network, Addresses: addressIndex, NoOnDemand: options.NoOnDemand,
		Identity: exchanger, Endpoints: options.Endpoints,
		BaseURI: options.BaseURI, Retention: options.Retention, StaleIfError: options.StaleIfError,
	}
	access := revision.NewAccess(resolver)
	writer := &status.Writer{Client: c, Revisions: revisions, Events: events}
	checker := &revision.Checker{
		Lifetime: ctx, Resolver: resolver, Store: revisions, Access: access, Report: writer.Report,
	}
	pinner := &pin.Pinner{
		Client: c, Checker: checker, Revisions: revisions, Launchers: launchers, Events: events, PeerHas: tracker.Has,
	}

	server := mgr.GetWebhookServer()
	injector := &inject.Webhook{Client: c, Pinner: pinner, BaseURI: options.BaseURI, Runtimes: options.Runtimes}
	server.Register(inject.Path, injector.Handler(mgr.GetScheme()))
	server.Register(validate.PathJobCache,
		admission.WithValidator[*v1alpha1.JobCache](mgr.GetScheme(), validate.JobCaches{Resolver: resolver, MaxRetention: options.MaxRetention}))
	server.Register(validate.PathMetadata, validate.Metadata())
	agentUser := fmt.Sprintf("system:serviceaccount:%s:jobcache-agent", options.Namespace)
	quotas := quota.Quotas{Cache: c, Default: options.NamespaceQuota}
	agentBroker := &broker.Broker{
		Client: c, Pinner: pinner, Access: access, Events: events, Tracker: tracker, Authority: rotator.Peers, Quotas: quotas,
		Runtimes: options.Runtimes,
	}
	for path, handler := range agentBroker.Handlers(agentUser) {
		server.Register(path, handler)
	}

	return errors.Join(
		mgr.Add(pinner.PinAtBinding(mgr.GetCache())),
		(&inject.Gate{Webhook: injector, Events: events}).Setup(ctx, mgr),
		mgr.Add(manager.RunnableFunc(tracker.RecordManifests)),
		(&pin.Restorer{Pinner: pinner}).Setup(mgr),
		(&status.Reconciler{Writer: writer, Checker: checker}).Setup(mgr),
		(&placement.Placer{Client: c, Pinner: pinner, Revisions: revisions, Access: access, Quotas: quotas, Events: events}).Setup(mgr),
		(&prefetch.Reconciler{Client: c, Revisions: revisions}).Setup(mgr),
		(&share.Publisher{Client: c}).Setup(ctx, mgr),
		(&collect.Pins{Client: c, Revisions: revisions, MaxRetention: options.MaxRetention}).Setup(mgr),
		(&collect.Readers{Client: c, Revisions: revisions}).Setup(ctx, mgr),
		(&collect.Revisions{Client: c, Revisions: revisions, Grace: options.RevisionGrace}).Setup(mgr),
	)
}

func cacheSynced(mgr manager.Manager) healthz.Checker {
	return func(request *http.Request) error {
		ctx, cancel := context.WithTimeout(request.Context(), 200*time.Millisecond)
		defer cancel()
		if !mgr.GetCache().WaitForCacheSync(ctx) {
			return errors.New("the cache has not been filled yet")
		}
		return nil
	}
}
