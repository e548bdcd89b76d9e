// Package sandbox drives the cluster of hack/sandbox, for tests that run under `hack/sandbox exec`.
// Its helpers fail the test on an error, and every wait has a deadline.
package sandbox

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	goruntime "runtime"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/origin"
)

const (
	// Address is the control plane's address, at which nodes and pods reach a test's own servers.
	Address = "10.77.0.1"
	// Timeout bounds a wait.
	Timeout = 3 * time.Minute

	commandTimeout = 10 * time.Minute
	pollInterval   = 100 * time.Millisecond
)

// Cluster is an administrator's connection to the sandbox. It holds no test's state, so tests can share it.
type Cluster struct {
	Config    *rest.Config
	Client    client.WithWatch
	Clientset kubernetes.Interface

	// address is where the nodes reach this process.
	address string
}

// Connect returns the sandbox that this process runs in. Its client knows the built-in types and those that addToScheme adds.
func Connect(t testing.TB, addToScheme ...func(*runtime.Scheme) error) *Cluster {
	t.Helper()
	// Only `hack/sandbox exec` sets this, so KUBECONFIG cannot be the user's own cluster.
	if os.Getenv("JOBCACHE_SANDBOX_ADDRESS") != Address || OnOwnCluster() {
		need.Missing(t, "to run under `hack/sandbox exec`, as `make test-e2e` does")
	}
	return connect(t, Address, addToScheme)
}

// OnOwnCluster reports whether hack/test-cluster has pointed the tests at a cluster of the user's own.
func OnOwnCluster() bool { return ownAddress() != "" }

func ownAddress() string { return os.Getenv("JOBCACHE_OWN_CLUSTER_ADDRESS") }

// ConnectToOwnCluster returns that cluster. Only tests that break nothing may use it.
func ConnectToOwnCluster(t testing.TB, addToScheme ...func(*runtime.Scheme) error) *Cluster {
	t.Helper()
	require.True(t, OnOwnCluster(), "run `make test-cluster`")
	return connect(t, ownAddress(), addToScheme)
}

func connect(t testing.TB, address string, addToScheme []func(*runtime.Scheme) error) *Cluster {
	t.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	require.NoError(t, err)
	config.QPS, config.Burst = 1000, 2000
	config.WarningHandler = rest.NoWarnings{}

	log.SetLogger(logr.Discard()) // Without a logger, controller-runtime prints a stack trace.
	scheme := runtime.NewScheme()
	require.NoError(t, clientgoscheme.AddToScheme(scheme))
	for _, add := range addToScheme {
		require.NoError(t, add(scheme))
	}
	c := &Cluster{Config: config, address: address}
	c.Client, err = client.NewWithWatch(config, client.Options{Scheme: scheme})
	require.NoError(t, err)
	c.Clientset, err = kubernetes.NewForConfig(config)
	require.NoError(t, err)
	return c
}

// Origin starts an HTTP origin that the nodes can reach, until the test ends.
// It sees a pod's requests come from the pod's node: see NodeAddress.
func (c *Cluster) Origin(t testing.TB) *origin.Server {
	t.Helper()
	server, err := origin.Start(net.JoinHostPort(c.address, "0"))
	require.NoError(t, err)
	t.Cleanup(server.Down)
	return server
}

// Kubectl runs kubectl and returns its standard output.
func (c *Cluster) Kubectl(t testing.TB, args ...string) string {
	t.Helper()
	return mustRun(t, "kubectl", args...)
}

// Helm runs helm and returns its standard output.
func (c *Cluster) Helm(t testing.TB, args ...string) string {
	t.Helper()
	return mustRun(t, "helm", args...)
}

// Run runs a program that may fail, and returns its standard output. The error holds all that it printed.
func Run(program string, args ...string) (string, error) {
	// The test's context cannot be used here, because it is cancelled before the test's cleanups run.
	ctx, cancel := context.WithTimeout(context.Background(), commandTimeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	command := exec.CommandContext(ctx, program, args...)
	command.Stdout, command.Stderr, command.WaitDelay = &stdout, &stderr, 5*time.Second
	if err := command.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s %s: %w\n%s%s", filepath.Base(program), strings.Join(args, " "), err, &stdout, &stderr)
	}
	return stdout.String(), nil
}

func mustRun(t testing.TB, program string, args ...string) string {
	t.Helper()
	output, err := Run(program, args...)
	require.NoError(t, err)
	return output
}

// RepositoryPath returns the absolute path of a file of this checkout.
func RepositoryPath(name string) string {
	_, thisFile, _, _ := goruntime.Caller(0)
	return filepath.Join(filepath.Dir(thisFile), "../..", name)
}

// ErrGiveUp ends a wait at once. A check wraps it when the awaited condition can no longer come true.
var ErrGiveUp = errors.New("no use waiting")

// Eventually polls until check returns nil. After Timeout it fails the test with check's last error.
func Eventually(t testing.TB, what string, check func(context.Context) error) {
	t.Helper()
	EventuallyWithin(t, Timeout, what, check)
}

// EventuallyWithin is Eventually with a deadline of the caller's.
func EventuallyWithin(t testing.TB, timeout time.Duration, what string, check func(context.Context) error) {
	t.Helper()
	started := time.Now()
	for {
		ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
		err := check(ctx)
		cancel()
		if err == nil {
			return
		}
		waited := time.Since(started)
		if waited > timeout || errors.Is(err, ErrGiveUp) {
			t.Fatalf("waited %s for %s: %v", waited.Round(time.Second), what, err)
		}
		time.Sleep(pollInterval)
	}
}
