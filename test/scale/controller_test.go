//go:build bench

package scale

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"runtime/pprof"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/stretchr/testify/require"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/controllers"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/envtest"
)

// portVariable turns this program into the controller, which then has a process of its own to be measured by.
const portVariable = "JOBCACHE_SCALE_CONTROLLER_PORT"

var logLevel slog.LevelVar

func TestMain(m *testing.M) {
	logLevel.Set(slog.LevelError)
	logger := logr.FromSlogHandler(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: &logLevel}))
	log.SetLogger(logger)
	klog.SetLogger(logger)
	port, err := strconv.Atoi(os.Getenv(portVariable))
	if err != nil {
		envtest.Main(m)
	} else if err := serve(port); err != nil {
		fmt.Fprintln(os.Stderr, "controller:", err)
		os.Exit(1)
	}
}

// usage is what the controller has used since it started.
type usage struct {
	CPU        time.Duration
	PeakMemory int64
	// Writes counts requests other than GET, refused ones too, by resource.
	Writes map[string]int
}

// controller is the benchmark's end of that process: a byte on its input asks for its usage, and the input's end stops it.
type controller struct {
	command *exec.Cmd
	input   io.WriteCloser
	output  *json.Decoder
}

func (c *cluster) startController(b *testing.B) *controller {
	self, err := os.Executable()
	require.NoError(b, err)
	command := exec.Command(self)
	command.Env = append(os.Environ(), fmt.Sprint(portVariable, "=", c.port), "KUBECONFIG="+c.kubeconfig)
	command.Stderr = os.Stderr
	input, err := command.StdinPipe()
	require.NoError(b, err)
	output, err := command.StdoutPipe()
	require.NoError(b, err)
	require.NoError(b, command.Start())
	return &controller{command, input, json.NewDecoder(output)}
}

func (c *controller) usage(b *testing.B) (used usage) {
	_, err := c.input.Write([]byte{0})
	require.NoError(b, err)
	require.NoError(b, c.output.Decode(&used))
	return used
}

func (c *controller) stop(b *testing.B) {
	require.NoError(b, c.input.Close())
	require.NoError(b, c.command.Wait())
}

func serve(port int) error {
	restConfig, err := config.GetConfig()
	if err != nil {
		return err
	}
	network, err := source.NewNetwork(source.Policy{})
	if err != nil {
		return err
	}
	if path := os.Getenv("SCALE_PROFILE"); path != "" {
		profile, err := os.Create(path)
		if err != nil {
			return err
		}
		if err := pprof.StartCPUProfile(profile); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	m := &meter{writes: map[string]int{}}
	restConfig.Wrap(func(next http.RoundTripper) http.RoundTripper { return metered{m, next} })
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		defer stop()
		for asked := make([]byte, 1); ; {
			if _, err := os.Stdin.Read(asked); err != nil || m.report(os.Stdout) != nil {
				logLevel.Set(slog.LevelError + 1) // each call that is cut short would complain
				return
			}
		}
	}()
	return controllers.Run(ctx, restConfig, controllers.Options{
		Namespace: ownNamespace, Host: loopback, BindHost: loopback, Port: port, MetricsAddress: "0", ProbeAddress: "0",
		Network: network, Retention: time.Hour, RevisionGrace: time.Minute,
	})
}

type meter struct {
	mu     sync.Mutex
	writes map[string]int
}

type metered struct {
	*meter
	next http.RoundTripper
}

var (
	resourcePath = regexp.MustCompile(`^/(?:api|apis/[^/]+)/[^/]+/(?:namespaces/[^/]+/)?([^/]+)(?:/[^/]+(/.+)?)?$`)
	peakResident = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)
)

func (m metered) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Method != http.MethodGet {
		m.mu.Lock()
		m.writes[resourcePath.ReplaceAllString(request.URL.Path, "$1$2")]++
		m.mu.Unlock()
	}
	return m.next.RoundTrip(request)
}

func (m *meter) report(to io.Writer) error {
	var times syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &times); err != nil {
		return err
	}
	status, err := os.ReadFile("/proc/self/status") // rusage's peak starts from the parent's
	if err != nil {
		return err
	}
	kibibytes, err := strconv.ParseInt(string(peakResident.FindSubmatch(status)[1]), 10, 64)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return json.NewEncoder(to).Encode(usage{CPU: time.Duration(times.Utime.Nano() + times.Stime.Nano()), PeakMemory: kibibytes << 10, Writes: m.writes})
}
