package plugin

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/plugin/doctor"
	"github.com/jobcache/jobcache/plugin/prefetch"
	"github.com/jobcache/jobcache/plugin/purge"
	"github.com/jobcache/jobcache/plugin/session"
	"github.com/jobcache/jobcache/plugin/status"
	"github.com/jobcache/jobcache/plugin/submit"
	"github.com/jobcache/jobcache/plugin/top"
)

var nodeKind = corev1.SchemeGroupVersion.WithKind("Node")

func oneName(cmd *cobra.Command, args []string) error {
	if len(args) != 1 || args[0] == "" {
		return fmt.Errorf("give one JobCache's name, as in `%s NAME`", cmd.CommandPath())
	}
	return nil
}

// ifGiven returns value, or nil if the flag was not on the command line.
func ifGiven[T any](cmd *cobra.Command, flag string, value *T) *T {
	if !cmd.Flags().Changed(flag) {
		return nil
	}
	return value
}

func (a *app) submit() *cobra.Command {
	o := submit.Options{Getenv: a.Getenv}
	cmd := &cobra.Command{
		Use:   "submit NAME [options] [--image IMAGE -- COMMAND...]",
		Short: "Make or update a JobCache, and start a Job that uses it",
		Long: "Make or update a JobCache, and start a Job that uses it. " +
			"Hadoop's options work as they are typed: -files, -archives, -libjars, -fs, -conf and -D.",
		Example: `  kubectl jobcache submit wc --staging hdfs://namenode:8020/user/me/staging \
    -files mapper.py -archives 'hdfs://namenode:8020/envs/py.tgz#env' --image python:3 -- ./mapper.py`,
		ValidArgsFunction: a.completeJobCacheName,
	}
	flags := cmd.Flags()
	o.Hadoop.AddFlags(flags)
	flags.StringVar(&o.Staging, "staging", "", "the directory in HDFS or S3 that local files are uploaded to")
	flags.StringVar(&o.StagingEndpoint, "staging-endpoint", "",
		"the S3 server's address from this machine, if it is not the Secret's")
	flags.StringArrayVar(&o.Secrets, "secret", nil,
		"the Secret for the upload and for every item; SCHEME=NAME is for one scheme's")
	links := flags.Bool("working-dir-links", false,
		"show the items in the pods' workingDir too (default: with --image, or any of Hadoop's spellings)")
	flags.StringVar(&o.Image, "image", "", "start a Job with this image")
	flags.StringVar(&o.WorkingDir, "working-dir", "",
		"the Job's working directory in the image (default: an empty "+submit.DefaultWorkingDir+")")
	flags.StringVar(&o.DryRun, "dry-run", submit.DryRunNone, "client or server: do not upload or change anything")
	flags.Lookup("dry-run").NoOptDefVal = submit.DryRunClient
	registerCompletion(cmd, "secret", a.completeNames(corev1.SchemeGroupVersion.WithKind("Secret")))

	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if dash := cmd.ArgsLenAtDash(); dash >= 0 {
			args, o.Command = args[:dash], args[dash:]
		}
		if err := oneName(cmd, args); err != nil {
			return fmt.Errorf("%w; a list has commas and no spaces, and a command comes after --", err)
		}
		o.Name = args[0]
		o.Links = ifGiven(cmd, "working-dir-links", links)
		s := a.offline()
		if o.DryRun != submit.DryRunClient {
			if s, err = a.connect(); err != nil {
				return err
			}
		}
		return submit.Run(cmd.Context(), s, o)
	}
	return cmd
}

func (a *app) status() *cobra.Command {
	cmd := &cobra.Command{
		Use: "status [NAME | OWNER/NAME | -A]", Short: "Show a JobCache's items, jobs and nodes, and why its pods wait; or list JobCaches",
		ValidArgsFunction: a.completeJobCacheName,
	}
	watch := cmd.Flags().BoolP("watch", "w", false, "keep it up to date, until interrupted")
	all := cmd.Flags().BoolP("all-namespaces", "A", false, "list the JobCaches of all namespaces")
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch {
		case *all && (len(args) > 0 || *watch):
			return errors.New("-A lists all JobCaches once; give it no name and no --watch")
		case len(args) > 0 || *watch:
			return oneName(cmd, args)
		}
		return nil
	}
	cmd.RunE = a.withSession(func(ctx context.Context, s *session.Session, name string) error {
		if name == "" {
			return status.RunList(ctx, s, *all)
		}
		if !*watch {
			return status.Run(ctx, s, name)
		}
		if err := status.Watch(ctx, s, name, func(*status.Report) (bool, error) { return false, nil }); ctx.Err() == nil {
			return err
		}
		return nil
	})
	return cmd
}

func (a *app) top() *cobra.Command {
	cmd := &cobra.Command{
		Use: "top [nodes | namespaces]", Short: "Show each node's space, hit ratio and bytes saved, or each namespace's part of the caches",
		Args: cobra.MaximumNArgs(1), ValidArgs: []string{"nodes", "namespaces"},
	}
	node := cmd.Flags().String("node", "", "only this node")
	registerCompletion(cmd, "node", a.completeNames(nodeKind))
	cmd.RunE = a.withSession(func(ctx context.Context, s *session.Session, by string) error {
		switch strings.ToLower(by) {
		case "", "nodes", "node", "no":
			return top.Run(ctx, s, a.Scrape, *node)
		case "namespaces", "namespace", "ns":
			return top.RunNamespaces(ctx, s, *node)
		}
		return fmt.Errorf("top cannot show %q; ask for nodes or namespaces", by)
	})
	return cmd
}

func (a *app) prefetch() *cobra.Command {
	var o prefetch.Options
	cmd := &cobra.Command{
		Use: "prefetch NAME", Short: "Fetch a JobCache onto nodes before any pod needs it, and keep it there",
		Args: oneName, ValidArgsFunction: a.completeJobCacheName,
	}
	flags := cmd.Flags()
	selector := flags.StringP("selector", "l", "", "only the nodes with these labels")
	nodes := flags.Int32("nodes", 0, "how many of the matching nodes to fill; 0 means all")
	flags.StringSliceVar(&o.Tolerate, "tolerate", nil, "the keys of taints to tolerate")
	flags.BoolVar(&o.Wait, "wait", false, "show the progress, and return once the nodes are filled")
	flags.DurationVar(&o.Timeout, "timeout", 30*time.Minute, "how long --wait waits; 0 means no limit")
	flags.BoolVar(&o.Stop, "stop", false, "stop prefetching it")
	for _, other := range []string{"selector", "nodes", "tolerate", "wait"} {
		cmd.MarkFlagsMutuallyExclusive("stop", other)
	}
	cmd.RunE = a.withSession(func(ctx context.Context, s *session.Session, name string) error {
		o.Name = name
		o.Selector = ifGiven(cmd, "selector", selector)
		o.Nodes = ifGiven(cmd, "nodes", nodes)
		return prefetch.Run(ctx, s, o)
	})
	return cmd
}

func (a *app) purge() *cobra.Command {
	var o purge.Options
	cmd := &cobra.Command{
		Use: "purge NAME | --node NODE | --all", Short: "Delete cached entries, except those in use",
		ValidArgsFunction: a.completeJobCacheName,
	}
	flags := cmd.Flags()
	all := flags.Bool("all", false, "every namespace's entries, on every node")
	flags.StringVar(&o.Node, "node", "", "this node's entries; with NAME, only that JobCache's")
	flags.BoolVar(&o.DryRun, "dry-run", false, "only print what would be deleted")
	flags.DurationVar(&o.Timeout, "timeout", 30*time.Second, "how long to wait for the agents; 0 does not wait")
	registerCompletion(cmd, "node", a.completeNames(nodeKind))
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		narrowed := len(args) > 0 || o.Node != ""
		if narrowed == *all {
			return errors.New("say what to purge: a JobCache's NAME, --node NODE, both, or else --all")
		}
		if len(args) > 0 {
			return oneName(cmd, args)
		}
		return nil
	}
	cmd.RunE = a.withSession(func(ctx context.Context, s *session.Session, name string) error {
		o.Name = name
		return purge.Run(ctx, s, o)
	})
	return cmd
}

func (a *app) doctor() *cobra.Command {
	var o doctor.Options
	cmd := &cobra.Command{
		Use: "doctor", Short: "Check the installation, and print how to fix each problem",
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: a.withSession(func(ctx context.Context, s *session.Session, _ string) error {
			return doctor.Run(ctx, s, a.Scrape, o)
		}),
	}
	flags := cmd.Flags()
	flags.BoolVar(&o.Live, "live", false, "also run pods that fetch and read small items, and then delete them")
	flags.StringSliceVar(&o.Nodes, "node", nil, "the nodes for --live (default: one of each kind, and at least two)")
	flags.StringVar(&o.RuntimeClass, "runtime-class", "", "the RuntimeClass of the pods that read, for --live")
	flags.DurationVar(&o.Timeout, "timeout", 3*time.Minute, "how long each step of --live may take")
	registerCompletion(cmd, "node", a.completeNames(nodeKind))
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		for _, flag := range []string{"node", "runtime-class", "timeout"} {
			if flags.Changed(flag) && !o.Live {
				return fmt.Errorf("--%s is for the live check; add --live", flag)
			}
		}
		if o.Timeout < time.Second {
			return errors.New("--timeout must be at least 1s")
		}
		return cobra.NoArgs(cmd, args)
	}
	return cmd
}
