package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/internal/probe"
)

func probeCommand() *cobra.Command {
	command := &cobra.Command{Use: "probe", Short: "The pods of `kubectl jobcache doctor --live`"}
	command.AddCommand(&cobra.Command{
		Use: "serve", Short: "Serve made-up items over HTTP", Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			server := &http.Server{Addr: fmt.Sprint(":", probe.Port), Handler: probe.Handler(), ReadHeaderTimeout: time.Minute}
			context.AfterFunc(command.Context(), func() { _ = server.Close() })
			if err := server.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
				return err
			}
			return nil
		},
	}, &cobra.Command{
		Use: "read SEED PATH...", Short: "Check such items, and leave the findings as the termination message",
		Args: cobra.MinimumNArgs(2),
		RunE: func(_ *cobra.Command, args []string) error {
			findings, err := json.Marshal(probe.Read(args[0], args[1:]))
			if err != nil {
				return err
			}
			return os.WriteFile(corev1.TerminationMessagePathDefault, findings, 0o600)
		},
	})
	return command
}
