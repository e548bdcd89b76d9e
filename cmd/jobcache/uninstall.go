package main

import (
	"context"

	"github.com/spf13/cobra"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"

	"github.com/jobcache/jobcache/controllers"
	"github.com/jobcache/jobcache/controllers/uninstall"
)

func uninstallCommand() *cobra.Command {
	var namespace string
	check := step("check", "Fail while a pod needs the agent", func(ctx context.Context, c client.Client) error {
		return uninstall.Check(ctx, c)
	})
	clean := step("clean", "Delete the controller's revisions, pins and lease", func(ctx context.Context, c client.Client) error {
		return uninstall.Clean(ctx, c, namespace, controllers.Lease)
	})
	clean.Flags().StringVar(&namespace, "namespace", "jobcache", "the namespace that jobcache was installed in")
	command := &cobra.Command{Use: "uninstall", Short: "The steps that the chart runs around helm uninstall"}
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
