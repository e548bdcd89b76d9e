package room

import (
	"cmp"
	"time"
)

// This file is the whole eviction order. A new rule is a Rank, its row in evictedFor, and its case in Use.Rank.

// Rank is a class of things that can be evicted. Lower ranks go first, and within a rank the least recently used.
type Rank int

// The ranks, in the order of eviction.
const (
	// Packed is the archives that an entry was unpacked from. They stay only for peers.
	Packed Rank = iota
	// Partial is a partial download that nobody has asked for since the agent started.
	Partial
	// Unused is an entry that nothing holds, or an on-demand page.
	Unused
	// LinkedFrom is an unused entry that the download of a newer version takes files from.
	LinkedFrom
	// AwaitingRetry is an entry, whole or partial, whose pod was deleted before it could start.
	AwaitingRetry
	PrefetchedPartial
	Prefetched
)

// Purpose says what room is needed for. Of two downloads, the one with the greater Purpose matters more.
type Purpose uint8

// The purposes.
const (
	// ForOptional is what the cache can do without: a page, or archives that are kept for peers.
	ForOptional Purpose = 1 << iota
	// ForMargin restores the margin above minFree after other programs have written into it.
	ForMargin
	ForPrefetch
	// ForRetry is a download that goes on after its pod was deleted.
	ForRetry
	// ForPod is a download that a pod waits for. It also restores minFree itself.
	ForPod

	forAnything = ForOptional | ForMargin | ForPrefetch | ForRetry | ForPod
)

// evictedFor has the purposes that may evict each rank.
var evictedFor = [...]Purpose{
	Packed:            forAnything,
	Partial:           forAnything,
	Unused:            forAnything,
	LinkedFrom:        ForPrefetch | ForRetry | ForPod,
	AwaitingRetry:     ForPod,
	PrefetchedPartial: ForMargin | ForPod,
	Prefetched:        ForMargin | ForPod,
}

// Use describes a directory that no pod uses or waits for. Each field is explained at the Rank of its name.
type Use struct{ Packed, Partial, LinkedFrom, AwaitingRetry, Prefetched bool }

// Rank returns the directory's class.
func (u Use) Rank() Rank {
	switch {
	case u.Packed:
		return Packed
	case u.Prefetched && u.Partial:
		return PrefetchedPartial
	case u.Prefetched:
		return Prefetched
	case u.AwaitingRetry:
		return AwaitingRetry
	case u.Partial:
		return Partial
	case u.LinkedFrom:
		return LinkedFrom
	}
	return Unused
}

// Candidate is something that could be evicted.
type Candidate struct {
	// ID lets the caller recognise a victim. The planner does not look at it.
	ID      any
	Rank    Rank
	LastUse time.Time
	Size    Space
	// Lineage is shared by the versions of one directory.
	Lineage string

	// disk is an index into Snapshot.Disks.
	disk int
}

// Compare is negative if a is evicted before b.
func Compare(a, b Candidate) int {
	return cmp.Or(cmp.Compare(a.Rank, b.Rank), a.LastUse.Compare(b.LastUse))
}

func (c Candidate) evictableFor(purpose Purpose) bool { return evictedFor[c.Rank]&purpose != 0 }
