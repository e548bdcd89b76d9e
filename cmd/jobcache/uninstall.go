package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"

	"github.com/jobcache/jobcache/controllers"
	"github.com/jobcache/jobcache/controllers/uninstall"
)

func uninstallCommand() *cobra.Command {
	var namespace, release string
	var revision int
	check := step("check", "Fail while a pod needs the agent", func(ctx context.Context, c client.Client) error {
		if err := uninstall.Check(ctx, c); err != nil {
			// Helm has already marked the release as uninstalling, and refuses to upgrade a release in that state.
			return fmt.Errorf("%w. To keep jobcache instead, run `helm rollback %s %d --namespace %s`, "+
				"or Helm will refuse to upgrade it", err, release, revision, namespace)
		}
		return nil
	})
	check.Flags().StringVar(&release, "release", "jobcache", "the name of the Helm release")
	check.Flags().IntVar(&revision, "revision", 1, "the release's current revision")
	clean := step("clean", "Delete the controller's revisions, pins and lease", func(ctx context.Context, c client.Client) error {
		return uninstall.Clean(ctx, c, namespace, controllers.Lease)
	})
	command := &cobra.Command{Use: "uninstall", Short: "The steps that the chart runs around helm uninstall"}
	command.PersistentFlags().StringVar(&namespace, "namespace", "jobcache",
		"the namespace that jobcache was installed in")
	command.AddCommand(check, clean)
	return command
}

func step(use, short string, run func(context.Context, client.Client) error) *cobra.Command {
	return &cobra.Command{Use: use, Short: short, Args: cobra.NoArgs, RunE: func(command *cobra.Command, _ []string) error {
		restConfig, err := config.GetConfig()
		if err != nil {
			return err
		}
		scheme, err := controllers.Scheme()
		if err != nil {
			return err
		}
		c, err := client.New(restConfig, client.Options{Scheme: scheme})
		if err != nil {
			return err
		}
		return run(command.Context(), c)
	}}
}
