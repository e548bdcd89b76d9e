package main

import (
	"github.com/spf13/cobra"

	"github.com/jobcache/jobcache/agent/keeper"
)

func keeperCommand() *cobra.Command {
	return &cobra.Command{
		Use: "keeper DIRECTORY", Short: "Keep this node's on-demand mounts open while its agent restarts",
		Args: cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error { return keeper.Run(command.Context(), args[0]) },
	}
}
