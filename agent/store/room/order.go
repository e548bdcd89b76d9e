package room

import (
	"cmp"
	"slices"
	"time"
)

// Rank is a class of things that can be evicted. Lower ranks go first, and within a rank the least recently used.
type Rank int

// The ranks, in the order of eviction. A new rule is a new rank, which the store gives out in entry.rankLocked.
const (
	// Packed is the archives that an entry was unpacked from. They stay only for peers.
	Packed Rank = iota
	// Partial is a partial download that nobody has asked for since the agent started.
	Partial
	// Unused is an entry that nothing holds, or an on-demand page.
	Unused
	// LinkedFrom is an entry that no pod holds, but from which the download of a newer version takes files.
	LinkedFrom
	// AwaitingRetry is an entry, whole or partial, whose pod was deleted before it could start.
	AwaitingRetry
	// PrefetchedPartial is a prefetch that is still being downloaded.
	PrefetchedPartial
	// Prefetched is a whole entry that only a prefetch holds.
	Prefetched
)

// Purpose says what room is needed for.
type Purpose int

// The purposes.
const (
	// ForOptional is what the cache can do without: a page, or archives that are kept for peers.
	ForOptional Purpose = iota
	// forMargin restores the margin above minFree after other programs have written into it.
	forMargin
	ForPrefetch
	// ForRetry is a download that goes on after its pod was deleted.
	ForRetry
	// ForPod is a download that a pod waits for. It also restores minFree itself.
	ForPod
)

// lastRank is how far down the order each purpose may evict.
var lastRank = [...]Rank{
	ForOptional: Unused, forMargin: Prefetched, ForPrefetch: LinkedFrom, ForRetry: LinkedFrom, ForPod: Prefetched,
}

// Candidate is something that could be evicted.
type Candidate struct {
	// ID lets the caller recognise a victim. The planner does not look at it.
	ID      any
	Rank    Rank
	LastUse time.Time
	Size    Space
	// Tenant is the namespace that it counts for.
	Tenant string

	disk int
	// beyondShare marks something wanted that goes before other tenants' unused entries.
	beyondShare bool
	// onlyBeyondShare marks what the purpose may evict only from another tenant that is beyond its share.
	onlyBeyondShare bool
}

// Compare is negative if a is evicted before b, given that they have one tenant.
func Compare(a, b Candidate) int {
	return cmp.Or(cmp.Compare(a.Rank, b.Rank), a.LastUse.Compare(b.LastUse))
}

// candidates merges the front of every queue, as far as its disk needs it to have what is wanted.
func (b budget) candidates(purpose Purpose, wanted Space) (merged []Candidate) {
	for disk, d := range b.disks {
		for _, queue := range d.Queues {
			obtainable := b.on(disk)
			if obtainable.Covers(wanted) {
				break
			}
			for c := range queue {
				if c.Rank > max(lastRank[purpose], AwaitingRetry) {
					break
				}
				// No quota counts what deleted pods have left, so a tenant could otherwise keep the whole cache with it.
				if c.onlyBeyondShare = c.Rank > lastRank[purpose]; c.onlyBeyondShare && c.Rank != AwaitingRetry {
					continue
				}
				// The margin is not worth what a download needs, or what a pod is about to ask for.
				if purpose == forMargin && (c.Rank == LinkedFrom || c.Rank == AwaitingRetry) {
					continue
				}
				c.disk = disk
				merged, obtainable = append(merged, c), obtainable.Plus(c.Size)
				if obtainable.Covers(wanted) {
					break
				}
			}
		}
	}
	slices.SortStableFunc(merged, Compare)
	return merged
}

// evictWhile takes candidates in order for as long as their disk is short, and adds their room to the budget.
func (b budget) evictWhile(candidates []Candidate, short func(disk int) bool) (victims, rest []Candidate) {
	for _, c := range candidates {
		if short(c.disk) {
			victims = append(victims, c)
			b.add(c.disk, c.Size)
		} else {
			rest = append(rest, c)
		}
	}
	return victims, rest
}

// Surplus returns what must go because other programs have written into minFree or its margin, or a capacity was
// lowered. It ignores Unwritten, since running downloads have made their own room.
func (s Snapshot) Surplus(tenants Tenants) (victims []Candidate) {
	for _, purpose := range []Purpose{ForPod, forMargin} {
		free := s.budget(purpose, nil)
		for i, d := range s {
			free.filesystem[i] = d.Headroom(purpose)
		}
		overdrawn := func(disk int) bool { return !free.on(disk).Covers(Space{}) }
		victims, _ = free.evictWhile(s.order(free.candidates(purpose, Space{}), nil, purpose, tenants), overdrawn)
		if len(victims) > 0 {
			break
		}
	}
	return victims
}

// NextVictim returns the first candidate on a disk's filesystem, if it has any.
func (s Snapshot) NextVictim(disk int) []Candidate {
	for _, c := range s.budget(ForPod, nil).candidates(ForPod, Space{Unlimited, Unlimited}) {
		if s[c.disk].Device == s[disk].Device {
			return []Candidate{c}
		}
	}
	return nil
}
