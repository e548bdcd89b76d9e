//go:build bench

package pipeline

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
)

// The model: bytes are a fluid, each link is shared evenly by the flows that can use it, and nothing fails. Times are in seconds.
const (
	entryBytes = 3e9
	linkRate   = 10e9 / 8
	// step is also what each hop delays a byte by.
	step = 0.005
	// statusLag is how long after it is whole a node shows as a holder.
	statusLag = 2.0
)

// host is a simulated node.
type host struct {
	Member
	joins, done float64
	// parents are nil for the origin.
	parents  [Stripes]*host
	has      [Stripes]float64
	depth    [Stripes]int
	uploaded float64
}

// flow is one stripe on its way to a host.
type flow struct {
	to     *host
	stripe int
	wants  float64
}

type simulation struct {
	hosts []*host
	// joined is how many have chosen their parents.
	joined                  int
	now                     float64
	fromOrigin, acrossZones float64
}

func (s *simulation) join() {
	var members []Member
	for _, h := range s.hosts[:s.joined] {
		h.Complete = h.done > 0 && s.now > h.done+statusLag
		members = append(members, h.Member)
	}
	for ; s.joined < len(s.hosts) && s.hosts[s.joined].joins <= s.now; s.joined++ {
		h := s.hosts[s.joined]
		for stripe, parent := range Choose(h.Member, members).Parents {
			from := s.hosts[number(parent.Peer)]
			if h.parents[stripe], h.depth[stripe] = from, 1; from.done == 0 {
				h.depth[stripe] += from.depth[stripe]
			}
		}
		members = append(members, h.Member)
	}
}

// advance moves one step's bytes, and reports whether any host lacks some.
func (s *simulation) advance() (busy bool) {
	flows := map[*host][]flow{}
	for _, h := range s.hosts[:s.joined] {
		var wants [Stripes]float64
		total := 0.0
		for stripe, parent := range h.parents {
			if wants[stripe] = entryBytes/Stripes - h.has[stripe]; parent != nil {
				wants[stripe] = parent.has[stripe] - h.has[stripe]
			}
			total += wants[stripe]
		}
		if h.done == 0 && slices.Min(h.has[:]) > entryBytes/Stripes-1 {
			h.done = s.now
		}
		if h.done > 0 {
			continue
		}
		busy = true
		for stripe, parent := range h.parents {
			flows[parent] = append(flows[parent], flow{h, stripe, wants[stripe] * min(1, linkRate*step/total)})
		}
	}
	for parent, out := range flows {
		s.upload(parent, out)
	}
	s.now += step
	return busy || s.joined < len(s.hosts)
}

func (s *simulation) upload(from *host, flows []flow) {
	flows = slices.DeleteFunc(flows, func(f flow) bool { return !(f.wants > 0) })
	slices.SortStableFunc(flows, func(a, b flow) int { return int(a.wants - b.wants) })
	left := linkRate * step
	for i, f := range flows {
		bytes := min(f.wants, left/float64(len(flows)-i))
		left -= bytes
		if f.to.has[f.stripe] += bytes; from == nil {
			s.fromOrigin += bytes
		} else if from.uploaded += bytes; from.Zone != f.to.Zone {
			s.acrossZones += bytes
		}
	}
}

// BenchmarkPeersSimulated runs Choose for nodes that join evenly over some seconds, in random zones. Only the choice is the real code.
func BenchmarkPeersSimulated(*testing.B) {
	fmt.Printf("SIMULATION: %.0f GB, links of %.0f Gbit/s; one node alone takes %.1f s\n", entryBytes/1e9, linkRate*8/1e9, entryBytes/linkRate)
	fmt.Println("nodes  zones  join within  origin copies  across zones  depth  most uploaded  median fetch  last done")
	for _, nodes := range []int{1000, 5000} {
		for _, c := range []struct {
			zones  int
			spread float64
		}{{1, 1}, {3, 1}, {1, 10}} {
			random := rand.New(rand.NewPCG(1, 2))
			s := &simulation{}
			for i := range nodes {
				s.hosts = append(s.hosts, &host{Member: member(i, strconv.Itoa(random.IntN(c.zones))), joins: c.spread * float64(i) / float64(nodes)})
			}
			for busy := true; busy; busy = s.advance() {
				s.join()
			}
			var depth int
			var uploaded, last float64
			var took []float64
			for _, h := range s.hosts {
				depth, uploaded, last = max(depth, slices.Max(h.depth[:])), max(uploaded, h.uploaded), max(last, h.done)
				took = append(took, h.done-h.joins)
			}
			slices.Sort(took)
			fmt.Printf("%5d  %5d  %9.0f s  %13.2f  %12.2f  %5d  %13.2f  %10.1f s  %7.1f s\n", nodes, c.zones, c.spread,
				s.fromOrigin/entryBytes, s.acrossZones/entryBytes, depth, uploaded/entryBytes, took[nodes/2], last)
		}
	}
}
