package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"sigs.k8s.io/controller-runtime/pkg/client/config"

	"github.com/jobcache/jobcache/controllers"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

func controllerCommand() *cobra.Command {
	options := controllers.Options{
		Port: 9443, MetricsAddress: metricsAddress, ProbeAddress: probeAddress, RevisionGrace: time.Minute,
		Endpoints: schemes.Endpoints{},
	}
	command := &cobra.Command{
		Use: "controller", Short: "Check sources, pin jobs, and serve the webhook and the agents", Args: cobra.NoArgs,
	}
	flags := command.Flags()
	flags.StringVar(&options.Namespace, "namespace", "jobcache", "the namespace that jobcache is installed in")
	flags.StringVar(&options.BaseURI, "base-uri", "",
		"completes a URI with no scheme, if its JobCache has no baseURI; the default is $JOBCACHE_BASE_URI")
	flags.DurationVar(&options.Retention, "retention", 10*time.Minute,
		"how long unused entries stay, if their JobCache does not say")
	flags.BoolVar(&options.NoOnDemand, "no-on-demand", false, "refuse items with fetchPolicy OnDemand")
	flags.DurationVar(&options.StaleIfError, "stale-if-error", 0,
		"how long an unreachable item's last version serves, if its JobCache does not say")
	flags.Func("launcher", "a row of the chart's launchers, as JSON; may be repeated", func(text string) error {
		options.Launchers = append(options.Launchers, job.Launcher{})
		return json.Unmarshal([]byte(text), &options.Launchers[len(options.Launchers)-1])
	})
	flags.StringArrayVar(&options.SourceNamespaces, "source-namespace", nil,
		"a namespace whose pods and Services every tenant may reach, or * for all; repeatable")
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
		options.Host = controllerHost(options.Namespace)
		return controllers.Run(command.Context(), restConfig, options)
	}
	return command
}

// controllerHost returns the DNS name of the controller's Service.
func controllerHost(namespace string) string {
	return fmt.Sprintf("jobcache-controller.%s.svc", namespace)
}
