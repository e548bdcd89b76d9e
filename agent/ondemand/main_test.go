package ondemand_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/brokerclient"
	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/agent/keeper"
	"github.com/jobcache/jobcache/agent/localize"
	"github.com/jobcache/jobcache/agent/metrics"
	"github.com/jobcache/jobcache/agent/ondemand"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

const roleVariable = "ONDEMAND_TEST_ROLE"

type agentConfig struct {
	Dir, BrokerURL    string
	CA                []byte
	Capacity, MinFree int64
	Patience          time.Duration
	NoFUSE            bool
}

// command is a line of the agent's input, and answer a line of its output.
type command struct {
	Publish, Unpublish *localize.Volume
	// Reject says that the bytes of an entry from peers were bad, and Withhold that it is damaged.
	Reject, Withhold content.Key
	// Function, if set, asks how often the agent's stacks name it.
	Function string
}

type answer struct {
	Error string
	Calls int
	// Stored is the bytes of pages that this process has put on the disk. Metrics has those with fetch="ondemand".
	Stored  int64
	Stats   store.Stats
	Metrics map[string]float64
}

// TestMain runs the tests in a mount namespace of their own. The test binary also plays the agent and the keeper.
func TestMain(m *testing.M) {
	var err error
	switch role := os.Getenv(roleVariable); {
	case role == "agent" || role == "keeper":
		err = play(role)
	case role == "tests" || os.Geteuid() != 0:
		os.Exit(m.Run())
	default:
		tests := exec.Command("/proc/self/exe", os.Args[1:]...)
		tests.Env, tests.Stdout, tests.Stderr = append(os.Environ(), roleVariable+"=tests"), os.Stdout, os.Stderr
		tests.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
		err = tests.Run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func play(role string) error {
	var config agentConfig
	if err := json.Unmarshal([]byte(os.Args[1]), &config); err != nil {
		return err
	}
	if role == "agent" {
		return playAgent(context.Background(), config)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	return keeper.Run(ctx, config.Dir+"/keeper")
}

func playAgent(ctx context.Context, config agentConfig) error {
	log.SetLogger(logr.Discard())
	cache, err := store.Open(store.Config{
		Disks: []store.Disk{{Path: config.Dir + "/disk", Capacity: amount.Bytes(config.Capacity)}}, MinFree: amount.Bytes(config.MinFree),
	})
	if err != nil {
		return err
	}
	go func() { _ = cache.Run(ctx) }()
	network, err := source.NewNetwork(source.Policy{})
	if err != nil {
		return err
	}
	registry := prometheus.NewRegistry()
	counts := metrics.New(registry, cache.Stats)
	broker := &brokerclient.Client{
		URL: config.BrokerURL, TokenFile: config.Dir + "/token", CABundle: func(context.Context) ([]byte, error) { return config.CA, nil },
	}
	service := &ondemand.Service{Dir: config.Dir + "/keeper", Store: cache, Broker: broker, Open: schemes.Opener(network), Budget: budget.New(budget.Machine{}, 0), Metrics: counts, Patience: config.Patience}
	fetcher := &fill.Filler{Broker: broker, Open: service.Open, Budget: service.Budget, Metrics: counts}
	service.Filler = fetcher
	if config.NoFUSE {
		service.Dir = ""
	}
	if err := service.Start(ctx); err != nil {
		return err
	}
	localizer := &localize.Localizer{Store: cache, Broker: broker, Fill: fetcher.For, OnDemand: service, Metrics: counts}

	for commands := json.NewDecoder(os.Stdin); ; {
		var c command
		switch err = commands.Decode(&c); {
		case err != nil:
			return err
		case c.Publish != nil:
			err = localizer.Publish(ctx, *c.Publish)
		case c.Reject != "":
			fetcher.Rejected(c.Reject, errors.New("the digest differs"))
		case c.Withhold != "":
			files, _ := cache.Files(c.Withhold)
			cache.Withhold(files, errors.New("it is damaged"))
		case c.Unpublish != nil:
			err = localizer.Unpublish(c.Unpublish.ID, c.Unpublish.Target)
		}
		a := answer{Metrics: onDemandMetrics(registry), Stats: cache.Stats()}
		a.Stats.Disks[0].Err = nil // JSON could not bring it back
		for _, key := range cache.Keys() {
			snapshot, _ := cache.Snapshot(key)
			a.Stored += snapshot.FetchedBytes
		}
		if c.Function != "" {
			stacks := make([]byte, 1<<20)
			a.Calls = strings.Count(string(stacks[:runtime.Stack(stacks, true)]), c.Function)
		}
		if err != nil {
			a.Error = err.Error()
		}
		if err := json.NewEncoder(os.Stdout).Encode(a); err != nil {
			return err
		}
	}
}

func onDemandMetrics(registry *prometheus.Registry) map[string]float64 {
	values := map[string]float64{}
	families, _ := registry.Gather()
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if labels := metric.GetLabel(); len(labels) > 0 && labels[0].GetValue() == "ondemand" {
				values[family.GetName()] += metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
			}
		}
	}
	return values
}
