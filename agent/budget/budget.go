// Package budget says what a node may spend on downloads, and divides that among those that are running.
package budget

import (
	"sync/atomic"

	"github.com/jobcache/jobcache/agent/diskio"
)

// Machine is what the agent has to work with.
type Machine struct {
	Cores int
	// Memory is the node's, and MemoryLimit the container's. MemoryLimit is 0 if there is none.
	Memory, MemoryLimit int64
}

// SmallMemory is the agent's memory on a small node. The pools of a Budget grow in step with it.
const SmallMemory = 192 << 20

// AgentMemory returns the Go memory limit that suits the machine.
func (m Machine) AgentMemory() int64 {
	const perCore, nodeShare = 24 << 20, 64
	memory := min(int64(m.Cores)*perCore, m.Memory/nodeShare)
	if m.MemoryLimit > 0 {
		memory = min(memory, m.MemoryLimit/2) // Socket buffers and unwritten files count against the limit too.
	}
	return max(memory, SmallMemory)
}

// Budget is shared by all of a node's downloads, whatever their fetch policy.
type Budget struct {
	// Scale is how many times a small node's budget this is.
	Scale int
	// Connections counts requests to origins and peers. Each has a buffer of 256 KiB.
	Connections *Pool
	// Uploads counts the buffers that are being sent to peers.
	Uploads *Pool
	// ReadAhead counts the on-demand pages that are in memory before a reader has asked for them.
	ReadAhead *Pool
	// Bandwidth is nil unless what comes from origins is capped.
	Bandwidth *Bandwidth
	// CPU is nil unless fills are to yield to other programs.
	CPU   *CPU
	Disks *diskio.Disks
}

// New returns the budget of an agent that has so much memory. It is never less than that of a small node.
// Memory beyond what suits the machine is left for other uses, such as the index of on-demand pages.
func New(machine Machine, memory int64) *Budget {
	scale := int(max(min(memory, machine.AgentMemory())/SmallMemory, 1))
	return &Budget{
		Scale:       scale,
		Connections: NewPool(256 * scale),
		Uploads:     NewPool(128 * scale),
		ReadAhead:   NewPool(80 * scale),
		Disks:       diskio.NewDisks(int64(scale) * 4 << 20),
	}
}

// User is one fill, repair or on-demand mount.
type User struct {
	// Tenant is the namespace that the work is done for.
	Tenant string
	// Background is set while no pod waits for the work, as in a prefetch.
	Background atomic.Bool

	// lastTurn orders the users of one tenant. Bandwidth.mu guards it.
	lastTurn int64
}
