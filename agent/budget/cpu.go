package budget

import (
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const (
	cpuSample = 60 * time.Millisecond
	// Fills pause for cpuPause after a sample in which these shares of the node's cores were passed.
	cpuPause                   = 2 * cpuSample
	minOwn, minOthers, maxIdle = 0.5, 0.2, 0.05
	// A pause is extended while other programs take minOthersAlone of the cores, up to maxPauses in a row.
	minOthersAlone, maxPauses = 0.5, 3
)

// CPU pauses fills while they take most of the node's cores and other programs compete for the rest.
// The kernel does not see to that: the agent may use all the weight of the node's pods against kubelet and the
// runtime, and it outweighs a pod that requests no CPU. A nil CPU never pauses.
type CPU struct {
	// usage returns what the agent has used and, if asked, the node's other programs and what was idle.
	usage func(ofNode bool) cpuUsage
	cores float64

	mu    sync.Mutex
	fills []*User
	// last was taken at sampled, and pausedUntil follows from it.
	last                 cpuUsage
	sampled, pausedUntil time.Time
	// pauses counts those in a row.
	pauses int
}

// cpuUsage is in seconds. busy includes own. It is 0 if the node's figures were not read.
type cpuUsage struct{ own, busy, idle float64 }

// NewCPU returns one that watches this process and its node.
func NewCPU() *CPU { return &CPU{usage: readUsage, cores: float64(runtime.NumCPU())} }

func readUsage(ofNode bool) (usage cpuUsage) {
	var own unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &own) // It fails only for bad arguments.
	usage.own = time.Duration(own.Utime.Nano() + own.Stime.Nano()).Seconds()
	if proc, err := procfs.NewDefaultFS(); ofNode && err == nil {
		stat, _ := proc.Stat() // Without it, fills never pause.
		node := stat.CPUTotal
		usage.busy, usage.idle = node.User+node.Nice+node.System+node.IRQ+node.SoftIRQ, node.Idle+node.Iowait
	}
	return usage
}

// Join notes a fill until leave is called.
func (c *CPU) Join(fill *User) (leave func()) {
	if c == nil {
		return func() {}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fills = append(c.fills, fill)
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.fills = slices.DeleteFunc(c.fills, func(other *User) bool { return other == fill })
	}
}

// Pause returns how long a fill is to sleep before its next block. It is not positive if the fill may go on.
func (c *CPU) Pause() time.Duration {
	if c == nil {
		return 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// Beside a single fill, the other programs are mostly the kernel and kubelet at work for the pod that waits for it.
	if len(c.fills) == 1 && !c.fills[0].Background.Load() {
		return 0
	}
	now := time.Now()
	if now.Before(c.pausedUntil) || now.Sub(c.sampled) < cpuSample {
		return c.pausedUntil.Sub(now)
	}
	before, all := c.last, now.Sub(c.sampled).Seconds()*c.cores
	afterPause := c.pausedUntil.After(c.sampled)
	own := c.usage(false).own - before.own
	// Reading the node's figures is slow on a large node, where the agent seldom takes so much.
	c.last, c.sampled = c.usage(afterPause || own > minOwn*all), now
	others, idle := c.last.busy-before.busy-own, c.last.idle-before.idle
	crowded := before.busy > 0 && own > minOwn*all && others > minOthers*all && idle < maxIdle*all
	if !afterPause {
		c.pauses = 0
	}
	if crowded || afterPause && others > minOthersAlone*all && c.pauses < maxPauses {
		c.pausedUntil = now.Add(cpuPause)
		c.pauses++
	}
	return c.pausedUntil.Sub(now)
}
