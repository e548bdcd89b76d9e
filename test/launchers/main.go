// Command launchers runs the controllers and webhooks of JobSet or of LeaderWorkerSet for one namespace, for the
// e2e tests. It is a module of its own, so that jobcache does not depend on them. Keep the versions in its go.mod
// equal to jobcache's, or Kubernetes' packages are compiled twice.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"

	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	jobset "sigs.k8s.io/jobset/api/jobset/v1alpha2"
	jobsetcontrollers "sigs.k8s.io/jobset/pkg/controllers"
	jobsetwebhooks "sigs.k8s.io/jobset/pkg/webhooks"
	lws "sigs.k8s.io/lws/api/leaderworkerset/v1"
	lwscontrollers "sigs.k8s.io/lws/pkg/controllers"
	lwswebhooks "sigs.k8s.io/lws/pkg/webhooks"
)

var launchers = map[string]func(context.Context, ctrl.Manager) error{"jobset": addJobSet, "lws": addLeaderWorkerSet}

func main() {
	var serving webhook.Options
	launcher := flag.String("launcher", "", "jobset or lws")
	namespace := flag.String("namespace", "", "the namespace to manage")
	flag.StringVar(&serving.Host, "host", "127.0.0.1", "the webhooks' address")
	flag.IntVar(&serving.Port, "port", 0, "the webhooks' port")
	flag.StringVar(&serving.CertDir, "cert-dir", "", "the directory of the webhooks' tls.crt and tls.key")
	flag.Parse()
	ctrl.SetLogger(klog.Background())
	if err := run(ctrl.SetupSignalHandler(), *launcher, *namespace, serving); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, launcher, namespace string, serving webhook.Options) error {
	add, found := launchers[launcher]
	if !found {
		return fmt.Errorf("there is no launcher %q: name jobset or lws", launcher)
	}
	if err := errors.Join(jobset.AddToScheme(scheme.Scheme), lws.AddToScheme(scheme.Scheme)); err != nil {
		return err
	}
	manager, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{
		Cache:         cache.Options{DefaultNamespaces: map[string]cache.Config{namespace: {}}},
		Metrics:       metricsserver.Options{BindAddress: "0"},
		WebhookServer: webhook.NewServer(serving),
	})
	if err != nil {
		return err
	}
	if err := add(ctx, manager); err != nil {
		return err
	}
	return manager.Start(ctx)
}

func addJobSet(ctx context.Context, m ctrl.Manager) error {
	return errors.Join(
		jobsetcontrollers.SetupJobSetIndexes(ctx, m.GetFieldIndexer()),
		jobsetcontrollers.SetupPodIndexes(ctx, m.GetFieldIndexer()),
		jobsetcontrollers.NewJobSetReconciler(m.GetClient(), m.GetScheme(), m.GetEventRecorder("jobset")).SetupWithManager(m),
		jobsetwebhooks.Setup(m),
	)
}

func addLeaderWorkerSet(_ context.Context, m ctrl.Manager) error {
	events := m.GetEventRecorder("leaderworkerset")
	return errors.Join(
		lwscontrollers.SetupIndexes(m.GetFieldIndexer()),
		lwscontrollers.NewLeaderWorkerSetReconciler(m.GetClient(), m.GetScheme(), events).SetupWithManager(m),
		lwscontrollers.NewPodReconciler(m.GetClient(), m.GetScheme(), events, nil).SetupWithManager(m),
		lwswebhooks.SetupLeaderWorkerSetWebhook(m),
		lwswebhooks.NewPodWebhook(nil).Setup(m),
	)
}
