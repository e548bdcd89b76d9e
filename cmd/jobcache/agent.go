package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent"
	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/amount"
)

// These limits keep an agent from flooding the API server when it reports thousands of entries after a restart.
const agentQPS, agentBurst = 50, 100

func agentCommand() *cobra.Command {
	options := agent.Options{
		MetricsAddress: metricsAddress, ProbeAddress: probeAddress, BrokerTokenFile: "/var/run/jobcache/token",
	}
	command := &cobra.Command{Use: "agent", Short: "Keep this node's cache, and mount it into pods", Args: cobra.NoArgs}
	flags := command.Flags()
	namespace := flags.String("namespace", "jobcache", "the namespace that jobcache is installed in")
	flags.StringVar(&options.NodeName, "node-name", "", "the name of this node")
	flags.StringVar(&options.PodUID, "pod-uid", "", "the UID of the agent's own pod")
	flags.StringVar(&options.KubeletDir, "kubelet-dir", "/var/lib/kubelet",
		"kubelet's --root-dir, mounted at the same path")
	flags.StringVar(&options.PeerAddress, "peer-address", "",
		"where to serve other agents, such as :7443; without it, every entry comes from its origin")
	flags.DurationVar(&options.Retention, "retention", 10*time.Minute,
		"how long an unused entry stays if its own retention was lost")
	maxRetention := maxRetentionFlag(flags, &options.Retention)
	flags.BoolVar(&options.MetricsByNamespace, "metrics-by-namespace", false, "add the metrics that name namespaces")
	flags.DurationVar(&options.ScrubInterval, "scrub-interval", 24*time.Hour,
		"how often each entry's bytes are checked; 0 for never")
	flags.StringVar(&options.KeeperDir, "keeper-dir", "",
		"the directory shared with the node's keeper; without it, fetchPolicy OnDemand is off")
	disks := flags.StringArray("disk", nil,
		`a cache disk, as {"path": on the host, "mountedAt": here, "capacity": "500Gi" or "50%"}; repeatable`)
	minFree := flags.String("min-free", "17%", "the space to leave free on each filesystem")
	bandwidth := flags.String("bandwidth", "", "the most bytes a second to take from origins, such as 500Mi; no limit if empty")
	memoryLimit := flags.Int64("memory-limit", 0, "the container's memory limit in bytes; 0 for none")
	network := networkFlags(flags)
	command.MarkFlagsRequiredTogether("node-name", "pod-uid", "disk")
	command.MarkFlagsOneRequired("node-name")
	command.RunE = func(command *cobra.Command, _ []string) (err error) {
		if options.Disks, err = parseDisks(*disks); err != nil {
			return err
		}
		if options.MinFree, err = amount.Parse(*minFree); err != nil {
			return fmt.Errorf("cache.minFree: %w", err)
		}
		if options.Budget, err = nodeBudget(*memoryLimit, *bandwidth); err != nil {
			return err
		}
		if options.Network, err = network(); err != nil {
			return err
		}
		options.KubeletDir, options.MaxRetention = filepath.Clean(options.KubeletDir), maxRetention()
		options.BrokerURL = "https://" + controllerHost(*namespace)
		restConfig, err := config.GetConfig()
		if err != nil {
			return err
		}
		restConfig.QPS, restConfig.Burst = agentQPS, agentBurst
		return agent.Run(command.Context(), restConfig, options)
	}
	return command
}

// nodeBudget also sizes the Go runtime. A memory limit from GOMEMLIMIT stays.
func nodeBudget(memoryLimit int64, bandwidth string) (*budget.Budget, error) {
	perSecond, err := parseBandwidth(bandwidth)
	if err != nil {
		return nil, err
	}
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return nil, fmt.Errorf("reading the size of the node's memory: %w", err)
	}
	machine := budget.Machine{
		Cores: runtime.GOMAXPROCS(0), Memory: int64(system.Totalram) * int64(system.Unit), MemoryLimit: memoryLimit,
	}
	// A goroutine that waits for the disk keeps its processor for a while, which leaves a core idle.
	const spareProcessors = 2
	runtime.GOMAXPROCS(machine.Cores + spareProcessors)
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(machine.AgentMemory())
	}
	memory := debug.SetMemoryLimit(-1) // A negative limit only reads it.
	node := budget.New(machine, memory)
	node.Bandwidth, node.CPU = budget.NewBandwidth(perSecond), budget.NewCPU()
	log.Log.Info("Sized the agent for its node", "cores", machine.Cores, "goMemoryLimit", memory, "scale", node.Scale)
	return node, nil
}

// parseBandwidth returns 0 for no limit.
func parseBandwidth(text string) (int64, error) {
	const least = 1e6
	if text = strings.TrimSpace(text); text == "" || text == "0" || strings.EqualFold(text, "unlimited") {
		return 0, nil
	}
	size := strings.TrimSuffix(text, "/s")
	rate, err := amount.Parse(size)
	// A lower-case b usually means bits, and would give eight times the bandwidth that was meant.
	if err != nil || rate.Of(0) < least || strings.HasSuffix(size, "b") {
		return 0, fmt.Errorf("agent.bandwidth: %q is not a rate of 1M or more: write bytes a second, such as 500Mi", text)
	}
	return rate.Of(0), nil
}

func parseDisks(values []string) ([]store.Disk, error) {
	disks := make([]store.Disk, len(values))
	for i, value := range values {
		var disk struct{ Path, MountedAt, Capacity string }
		if err := json.Unmarshal([]byte(value), &disk); err != nil {
			return nil, fmt.Errorf("--disk %s: %w", value, err)
		}
		capacity, err := amount.Parse(disk.Capacity)
		if err != nil {
			return nil, fmt.Errorf("cache.disks[%d].capacity: %w", i, err)
		}
		disks[i] = store.Disk{Name: disk.Path, Path: disk.MountedAt, Capacity: capacity}
	}
	return disks, nil
}
