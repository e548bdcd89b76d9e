package ondemand

import (
	"slices"
	"sync"

	"github.com/jobcache/jobcache/agent/store/pages"
)

const (
	// A reader is sequential once it has read minRun bytes in a row. It then gets as much read ahead as it has read, up to maxAhead pages.
	minRun   = 2 * pages.Size
	maxAhead = 64
	// maxAheadOnNode bounds the memory of the pages on their way, and runPages is the most of them in one request.
	maxAheadOnNode = 64
	runPages       = 4
	// primedPages is how far the disk reads ahead. Each page is a file, so the kernel would not by itself.
	primedPages = 8
	maxStreams  = 64
)

// stream is a series of reads, each where the last ended. Reads carry no handle, so that is all that tells readers apart.
type stream struct {
	// file is the index of its node.
	file int64
	// next is where the last read ended, and run how much has been read.
	next, run int64
	// missed is whether any read has. Reading what is cached must cost the source nothing.
	missed bool
	// The pages before these have been asked of the source, and of the disk.
	fetched, primed int64
	// brought are the pages that were fetched ahead of the reader, and that it has not left behind.
	brought []int64
}

// streams has the most recently used last.
type streams struct {
	sync.Mutex
	recent []*stream
}

func (s *streams) follow(file *node, offset, length int64) *stream {
	// The kernel has a few requests out at once, which can overtake each other.
	slack := 3 * length
	var found *stream
	for i, candidate := range slices.Backward(s.recent) {
		if candidate.file == file.index && offset >= candidate.next-slack && offset <= candidate.next+slack {
			found, s.recent = candidate, slices.Delete(s.recent, i, i+1)
			break
		}
	}
	if found == nil {
		found = &stream{file: file.index, next: offset}
		if len(s.recent) == maxStreams {
			s.recent = slices.Delete(s.recent, 0, 1)
		}
	}
	s.recent = append(s.recent, found)
	found.next, found.run = max(found.next, offset+length), found.run+length
	return found
}

// readAhead notes a read, and starts on the pages that a sequential reader will want next.
// A part that only read-ahead has brought is marked as missed, or a first pass over a file would look like a run of hits.
func (v *view) readAhead(file *node, offset, length int64, parts []part) {
	missed := slices.ContainsFunc(parts, func(p part) bool { return p.missed })
	v.streams.Lock()
	defer v.streams.Unlock()
	s := v.streams.follow(file, offset, length)
	s.brought = slices.DeleteFunc(s.brought, func(page int64) bool { return page < parts[0].page-runPages })
	for i, p := range parts {
		parts[i].missed = p.missed || slices.Contains(s.brought, p.page)
	}
	if s.missed = s.missed || missed; s.run < minRun {
		return
	}
	next, end, window := pagesIn(s.next), pagesIn(file.blob.Size), min(s.run/pages.Size, maxAhead)
	from, to := max(s.fetched, next), min(next+window, end)
	// Waiting for a whole run keeps requests large.
	if s.missed && !v.noRoom.Load() && (to-from >= min(runPages, window) || to == end) {
		started, reached := v.fetchAhead(file, from, to)
		s.brought, s.fetched = append(s.brought, started...), reached
	}
	from, to = max(s.primed, next), min(next+min(window, primedPages), end)
	if s.primed = max(s.primed, to); from < to && !missed {
		go func() {
			for page := from; page < to; page++ {
				v.pages.Prime(file.firstPage + page)
			}
		}()
	}
}
