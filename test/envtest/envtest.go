// Package envtest gives a test package one real etcd and API server, on loopback, with jobcache's CRDs installed.
// It has no controller manager, scheduler or kubelet: nothing runs, and nothing is garbage-collected.
//
//	func TestMain(m *testing.M) { envtest.Main(m) }
package envtest

import (
	"fmt"
	"os"
	"path/filepath"
	goruntime "runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/jobcache/jobcache/test/need"
)

var shared struct {
	inMain bool
	once   sync.Once
	env    *envtest.Environment
	err    error
	atExit []func()
}

// Main runs a package's tests, stops the servers if a test started them, and exits. Call it from TestMain.
func Main(m *testing.M) {
	shared.inMain = true
	code := m.Run()
	for _, stop := range shared.atExit {
		stop()
	}
	if shared.env != nil {
		if err := shared.env.Stop(); err != nil {
			fmt.Fprintln(os.Stderr, "stopping envtest:", err)
			code = 1
		}
	}
	os.Exit(code)
}

// AtExit has Main call stop before the servers end, for a client that the package's tests share.
// Call it from one goroutine only.
func AtExit(stop func()) { shared.atExit = append(shared.atExit, stop) }

// Environment returns the package's servers, and starts them on the first call.
func Environment(t testing.TB) *envtest.Environment {
	t.Helper()
	require.True(t, shared.inMain, "call envtest.Main from TestMain, or the servers outlive the tests")
	etcd, apiServer, kubectl := need.Program(t, "etcd"), need.Program(t, "kube-apiserver"), need.Program(t, "kubectl")
	shared.once.Do(func() {
		shared.env = configure(etcd, apiServer, kubectl)
		_, shared.err = shared.env.Start()
	})
	require.NoError(t, shared.err, "starting envtest")
	return shared.env
}

func configure(etcd, apiServer, kubectl string) *envtest.Environment {
	if goruntime.GOARCH == "arm64" {
		_ = os.Setenv("ETCD_UNSUPPORTED_ARCH", "arm64") // etcd 3.4 runs there only if told to
	}
	_, thisFile, _, _ := goruntime.Caller(0)
	env := &envtest.Environment{
		CRDDirectoryPaths:        []string{filepath.Join(filepath.Dir(thisFile), "../../config/crd/bases")},
		ErrorIfCRDPathMissing:    true,
		CRDInstallOptions:        envtest.CRDInstallOptions{MaxTime: time.Minute},
		UseExistingCluster:       new(false), // whatever the environment says, never the user's cluster
		ControlPlaneStartTimeout: 2 * time.Minute,
		ControlPlaneStopTimeout:  time.Minute,
	}
	env.ControlPlane.Etcd = &envtest.Etcd{Path: etcd}
	env.ControlPlane.KubectlPath = kubectl
	server := env.ControlPlane.GetAPIServer()
	server.Path = apiServer
	server.Configure().
		Set("advertise-address", "127.0.0.1"). // the default needs a route out
		Set("endpoint-reconciler-type", "none")
	return env
}

// Config returns an administrator's connection to the API server. The caller may change it.
func Config(t testing.TB) *rest.Config {
	t.Helper()
	return rest.CopyConfig(Environment(t).Config)
}

// Client returns an administrator's uncached client, for the built-in types and those that addToScheme adds.
func Client(t testing.TB, addToScheme ...func(*runtime.Scheme) error) client.WithWatch {
	t.Helper()
	scheme := runtime.NewScheme()
	require.NoError(t, clientgoscheme.AddToScheme(scheme))
	for _, add := range addToScheme {
		require.NoError(t, add(scheme))
	}
	c, err := client.NewWithWatch(Config(t), client.Options{Scheme: scheme})
	require.NoError(t, err)
	return c
}

// Namespace makes a namespace for one test. It stays, since no controller here would empty it.
func Namespace(t testing.TB) string {
	t.Helper()
	clientset, err := kubernetes.NewForConfig(Config(t))
	require.NoError(t, err)
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}}
	namespace, err = clientset.CoreV1().Namespaces().Create(t.Context(), namespace, metav1.CreateOptions{})
	require.NoError(t, err)
	return namespace.Name
}
