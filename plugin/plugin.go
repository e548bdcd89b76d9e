// Package plugin is the command line of `kubectl jobcache`. Each command's work is in a package below it.
package plugin

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/version"
	"github.com/jobcache/jobcache/plugin/agents"
	"github.com/jobcache/jobcache/plugin/generic"
	"github.com/jobcache/jobcache/plugin/session"
)

// Host is what the plugin needs from its process. Tests supply their own.
type Host struct {
	Streams genericiooptions.IOStreams
	Clock   clock.Clock
	Getenv  func(string) string
	Scrape  agents.Scraper
}

// app holds the flags that every command has.
type app struct {
	Host
	kubeconfig *clientcmd.ClientConfigLoadingRules
	overrides  clientcmd.ConfigOverrides
	format     session.Format
}

// Run runs one command line, whose first word is the program's name.
func Run(ctx context.Context, host Host, argv []string) error {
	args := argv[1:]
	if at := slices.Index(args, "submit"); at >= 0 {
		args = slices.Concat(args[:at], generic.Normalize(args[at:]))
	}
	// For shell completion, kubectl runs a program with this name, which may be a link to this one.
	if strings.HasPrefix(filepath.Base(argv[0]), "kubectl_complete-") {
		args = slices.Concat([]string{cobra.ShellCompRequestCmd}, args)
	}
	root := (&app{Host: host}).command()
	root.SetArgs(args)
	return session.Explain(root.ExecuteContext(ctx))
}

func (a *app) command() *cobra.Command {
	root := &cobra.Command{
		Use: "kubectl-jobcache", Short: "Submit, inspect and purge the files that jobcache keeps on nodes",
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl jobcache"},
		Version:     version.String(), SilenceUsage: true, SilenceErrors: true,
	}
	root.SetIn(a.Streams.In)
	root.SetOut(a.Streams.Out)
	root.SetErr(a.Streams.ErrOut)

	// These are kubectl's flags. cli-runtime's ConfigFlags has them too, but would link all of kustomize into the
	// binary.
	flags := root.PersistentFlags()
	flagNames := clientcmd.RecommendedConfigOverrideFlags("")
	flagNames.ClusterOverrideFlags.APIServer.ShortName = "s"
	clientcmd.BindOverrideFlags(&a.overrides, flags, flagNames)
	a.kubeconfig = clientcmd.NewDefaultClientConfigLoadingRules()
	flags.StringVar(&a.kubeconfig.ExplicitPath, clientcmd.RecommendedConfigPathFlag, "",
		"Path to the kubeconfig file to use")
	flags.VarP(&a.format, "output", "o", "Print json or yaml in place of text")
	formats := []string{string(session.JSON), string(session.YAML)}
	registerCompletion(root, "output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp))
	registerCompletion(root, "namespace", a.completeNames(corev1.SchemeGroupVersion.WithKind("Namespace")))

	root.AddCommand(a.submit(), a.status(), a.top(), a.prefetch(), a.purge(), a.doctor())
	return root
}

// offline returns a session that has no connection to a cluster.
func (a *app) offline() *session.Session {
	return &session.Session{
		IOStreams: a.Streams, Namespace: a.overrides.Context.Namespace, Format: a.format, Clock: a.Clock,
	}
}

func (a *app) connect() (s *session.Session, err error) {
	s = a.offline()
	config := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(a.kubeconfig, &a.overrides)
	if s.Config, err = config.ClientConfig(); clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("no cluster is configured; set KUBECONFIG, or give --kubeconfig")
	} else if err != nil {
		return nil, err
	}
	if s.Namespace, _, err = config.Namespace(); err != nil {
		return nil, err
	}
	s.Config.WarningHandler = rest.NewWarningWriter(s.ErrOut, rest.WarningWriterOptions{Deduplicate: true})
	// Turn off client-side rate limiting. Each command limits its own concurrency, and the API server has its own
	// limits.
	s.Config.QPS = -1
	scheme := runtime.NewScheme()
	if err := errors.Join(clientgoscheme.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	s.Client, err = client.New(s.Config, client.Options{Scheme: scheme})
	return s, err
}

// withSession turns a function that needs a cluster into a command's RunE.
func (a *app) withSession(
	run func(ctx context.Context, s *session.Session, name string) error,
) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		s, err := a.connect()
		if err != nil {
			return err
		}
		return run(cmd.Context(), s, cmp.Or(args...))
	}
}

func registerCompletion(cmd *cobra.Command, flag string, with cobra.CompletionFunc) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag, with))
}

// completeNames completes the name of an object of a kind. It offers nothing to a user who may not list them.
func (a *app) completeNames(kind schema.GroupVersionKind) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) (matches []string, _ cobra.ShellCompDirective) {
		var list metav1.PartialObjectMetadataList
		list.SetGroupVersionKind(kind)
		if s, err := a.connect(); err == nil {
			_ = s.Client.List(cmd.Context(), &list, client.InNamespace(s.Namespace))
		}
		for _, object := range list.Items {
			if strings.HasPrefix(object.Name, typed) {
				matches = append(matches, object.Name)
			}
		}
		return matches, cobra.ShellCompDirectiveNoFileComp
	}
}

// completeJobCacheName completes a command's one argument.
func (a *app) completeJobCacheName(
	cmd *cobra.Command, args []string, typed string,
) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return a.completeNames(v1alpha1.GroupVersion.WithKind("JobCache"))(cmd, args, typed)
}
