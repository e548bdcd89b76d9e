// Command jobcache runs the controller, the node agent, the keeper or one of the chart's uninstall hooks.
package main

import (
	"fmt"
	"log/slog"
	"os"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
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
		SilenceUsage: true, SilenceErrors: true, CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		PersistentPreRun: func(*cobra.Command, []string) {
			level := slog.Level(-min(verbosity, maxVerbosity))
			logger := logr.FromSlogHandler(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: level}))
			log.SetLogger(logger)
			klog.SetLogger(logger)
		},
	}
	root.PersistentFlags().IntVarP(&verbosity, "verbosity", "v", 0, "how much to log, from 0 to 5")
	root.AddCommand(controllerCommand(), agentCommand(), keeperCommand(), uninstallCommand())
	if err := root.ExecuteContext(signals.SetupSignalHandler()); err != nil {
		fmt.Fprintln(os.Stderr, "jobcache:", err)
		os.Exit(1)
	}
}
