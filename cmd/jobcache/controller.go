package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"sigs.k8s.io/controller-runtime/pkg/client/config"

	"github.com/jobcache/jobcache/controllers"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

func controllerCommand() *cobra.Command {
	options := controllers.Options{
		RevisionGrace: time.Minute,
		Endpoints:     schemes.Endpoints{},
	}
	command := &cobra.Command{
		Use: "controller", Short: "Check sources, pin jobs, and serve the webhook and the agents", Args: cobra.NoArgs,
	}
	flags := command.Flags()
	flags.StringVar(&options.Namespace, "namespace", "jobcache", "the namespace that jobcache is installed in")
	flags.IntVar(&options.Port, "port", 9443, "where to serve the webhooks and the agents")
	flags.StringVar(&options.MetricsAddress, "metrics-address", metricsAddress, "where to serve metrics")
	flags.StringVar(&options.ProbeAddress, "probe-address", probeAddress, "where to answer kubelet's probes")
	flags.StringVar(&options.BaseURI, "base-uri", "",
		"completes a URI with no scheme, if its JobCache has no baseURI; the default is $JOBCACHE_BASE_URI")
	flags.DurationVar(&options.Retention, "retention", 10*time.Minute,
		"how long unused entries stay, if their JobCache does not say")
	maxRetention := maxRetentionFlag(flags, &options.Retention)
	flags.Func("namespace-quota", "the most of a node's cache that a namespace may hold, unless it has its own quota", func(text string) error {
		options.NamespaceQuota = amount.Quota(text)
		return options.NamespaceQuota.Check()
	})
	flags.BoolVar(&options.NoOnDemand, "no-on-demand", false, "refuse items with fetchPolicy OnDemand")
	flags.DurationVar(&options.StaleIfError, "stale-if-error", 0,
		"how long an unreachable item's last version serves, if its JobCache does not say")
	flags.Func("launcher", "a row of the chart's launchers, as JSON; may be repeated", func(text string) error {
		options.Launchers = append(options.Launchers, job.Launcher{})
		return json.Unmarshal([]byte(text), &options.Launchers[len(options.Launchers)-1])
	})
	flags.StringArrayVar(&options.SourceNamespaces, "source-namespace", nil,
		"a namespace whose pods and Services every tenant may reach, or * for all; repeatable")
	flags.StringArrayVar(&options.Runtimes.RecursiveClasses, "recursive-runtime-class", nil,
		"a RuntimeClass that binds a volume with the mounts inside it; repeatable")
	flags.BoolVar(&options.Runtimes.NonRecursiveDefault, "non-recursive-default-runtime", false,
		"the default runtime binds a volume without the mounts inside it")
	flags.Func("endpoint", "the default server of a scheme, as s3=URL or hf=URL; repeatable", options.Endpoints.Set)
	flags.Func("workload-identity", "the chart's workloadIdentity, as JSON", func(text string) error {
		return json.Unmarshal([]byte(text), &options.Identity)
	})
	network := networkFlags(flags)
	command.RunE = func(command *cobra.Command, _ []string) error {
		restConfig, err := config.GetConfig()
		if err != nil {
			return err
		}
		if options.Network, err = network(); err != nil {
			return err
		}
		// The chart uses the variable, because the URI may hold a credential and many users can read a pod's arguments.
		options.BaseURI = cmp.Or(options.BaseURI, os.Getenv("JOBCACHE_BASE_URI"))
		options.Host, options.MaxRetention = controllerHost(options.Namespace), maxRetention()
		return controllers.Run(command.Context(), restConfig, options)
	}
	return command
}

// controllerHost returns the DNS name of the controller's Service.
func controllerHost(namespace string) string {
	return fmt.Sprintf("jobcache-controller.%s.svc", namespace)
}

// maxRetentionFlag adds the flag that the controller and the agent share. It caps what tenants ask for, and so never
// the operator's own default.
func maxRetentionFlag(flags *pflag.FlagSet, byDefault *time.Duration) func() time.Duration {
	longest := flags.Duration("max-retention", 168*time.Hour, "the longest retention that a JobCache can have")
	return func() time.Duration { return max(*longest, *byDefault, time.Nanosecond) } // Zero would mean no limit.
}
