// Package stage measures where a fill's time goes, so that an operator can tell what limits it.
package stage

import (
	"sync"
	"time"
)

// Stage is something that a fill spends time on. It is a label's value.
type Stage string

// The stages.
const (
	Source    Stage = "source"
	Peer      Stage = "peer"
	Bandwidth Stage = "bandwidth"
	Hashing   Stage = "hashing"
	Writing   Stage = "writing"
	Unpacking Stage = "unpacking"
	Flushing  Stage = "flushing"
	Yielding  Stage = "yielding"
	// Idle is a worker's wait for an earlier stage. It is not reported.
	Idle Stage = ""
)

// Reported lists all stages but Idle.
var Reported = []Stage{Source, Peer, Bandwidth, Hashing, Writing, Unpacking, Flushing, Yielding}

// Meter divides the time that passes among the stages that a group of workers is in, by how many are in each.
// So a second counts once, however many connections a download has. A nil Meter measures nothing.
type Meter struct {
	report func(Stage, time.Duration)

	mu      sync.Mutex
	workers map[Stage]int
	since   time.Time
}

// NewMeter returns a Meter that reports time as it passes.
func NewMeter(report func(Stage, time.Duration)) *Meter {
	return &Meter{report: report, workers: map[Stage]int{}}
}

// Enter adds a worker to a stage.
func (m *Meter) Enter(stage Stage) { m.change(func() { m.workers[stage]++ }) }

// Leave removes a worker from a stage.
func (m *Meter) Leave(stage Stage) { m.change(func() { m.workers[stage]-- }) }

// Move takes a worker from one stage to another.
func (m *Meter) Move(from, to Stage) { m.change(func() { m.workers[from]--; m.workers[to]++ }) }

func (m *Meter) change(do func()) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	// Several goroutines of one worker may each have moved it, which takes its first stage below zero.
	total := 0
	for _, workers := range m.workers {
		total += max(workers, 0)
	}
	for stage, workers := range m.workers {
		if workers > 0 && stage != Idle {
			m.report(stage, now.Sub(m.since)*time.Duration(workers)/time.Duration(total))
		}
	}
	m.since = now
	do()
}
