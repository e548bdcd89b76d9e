// Go listens with Multipath TCP by default. On Linux 6.1, SELinux then denies a confined container the connections that
// it accepts.
//go:debug multipathtcp=0

// Command jobcache runs the controller, the node agent, the keeper, one of the chart's uninstall hooks, or a pod of
// doctor's live check.
package main

import (
	"fmt"
	"log/slog"
	"os"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/jobcache/jobcache/internal/version"
)

const (
	metricsAddress = ":8080"
	probeAddress   = ":8081"
	// maxVerbosity stays below the level at which client-go logs response bodies, which would include Secrets.
	maxVerbosity = 5
)

func main() {
	var verbosity int
	root := &cobra.Command{
		Use: "jobcache", Short: "A node-local cache of files and archives for Kubernetes pods",
		Version: version.String(), SilenceUsage: true, SilenceErrors: true, CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		PersistentPreRun: func(*cobra.Command, []string) {
			level := slog.Level(-min(verbosity, maxVerbosity))
			logger := logr.FromSlogHandler(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: level}))
			log.SetLogger(logger)
			klog.SetLogger(logger)
		},
	}
	metrics.Registry.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "jobcache_build_info", Help: "Always 1. Its label has the version of this controller or agent.",
		ConstLabels: prometheus.Labels{"version": version.String()},
	}, func() float64 { return 1 }))
	root.PersistentFlags().IntVarP(&verbosity, "verbosity", "v", 0, "how much to log, from 0 to 5")
	root.AddCommand(controllerCommand(), agentCommand(), keeperCommand(), uninstallCommand(), probeCommand())
	if err := root.ExecuteContext(signals.SetupSignalHandler()); err != nil {
		fmt.Fprintln(os.Stderr, "jobcache:", err)
		os.Exit(1)
	}
}
