package ondemand

import (
	"slices"
	"sync"
	"time"

	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/agent/store/pages"
)

const (
	// A reader is sequential once it has read minRun bytes in a row.
	// It then gets as much read ahead as it has read, up to its share of maxAhead pages, or more on a large node.
	minRun   = 2 * pages.Size
	maxAhead = 64
	// primedPages is how far the disk reads ahead. Each page is a file, so the kernel would not do that by itself.
	primedPages = 8
	maxStreams  = 64
)

// stream is a series of reads, each where the last ended. Reads carry no handle, so only that tells readers apart.
type stream struct {
	// file is the index of its node.
	file int64
	// next is where the last read ended, and run how much has been read.
	next, run int64
	// missed is whether any read has missed the cache. Until one has, nothing is fetched ahead.
	missed   bool
	lastRead time.Time
	// The pages before fetched have been requested from the source, and those before primed from the disk.
	fetched, primed int64
	// prefetched are the pages that were fetched ahead of the reader, and that it has not passed yet.
	prefetched []int64
}

// streams has the most recently used last.
type streams struct {
	sync.Mutex
	recent []*stream
}

// follow returns the stream that a read belongs to.
func (s *streams) follow(file *node, offset, length int64) *stream {
	// The kernel has a few requests out at once, which can overtake each other. One that strays further begins a stream
	// of its own. The longest stream wins, or that new one would capture the reader and restart its read-ahead.
	slack := 3 * length
	found := &stream{file: file.index, next: offset}
	for _, other := range s.recent {
		if other.file == file.index && offset >= other.next-slack && offset <= other.next+slack && other.run > found.run {
			found = other
		}
	}
	s.recent = slices.DeleteFunc(s.recent, func(other *stream) bool { return other == found })
	if len(s.recent) == maxStreams {
		s.recent = slices.Delete(s.recent, 0, 1)
	}
	s.recent = append(s.recent, found)
	found.next, found.run, found.lastRead = max(found.next, offset+length), found.run+length, time.Now()
	return found
}

// window returns how many pages a stream may have ahead. The sequential readers of a mount get equal shares.
func (s *streams) window(of *stream, scale int) int64 {
	var active int64
	for _, other := range s.recent {
		if other.missed && other.run >= minRun && of.lastRead.Sub(other.lastRead) < time.Second {
			active++
		}
	}
	return min(of.run/pages.Size, max(maxAhead*int64(scale)/max(active, 1), download.RunPages))
}

// readAhead notes a read, and requests the pages that a sequential reader will want next.
// A part that only read-ahead has brought is marked as missed, or a first pass over a file would look like hits.
func (v *view) readAhead(file *node, offset, length int64, parts []part) {
	missed := slices.ContainsFunc(parts, func(p part) bool { return p.missed })
	v.streams.Lock()
	defer v.streams.Unlock()
	s := v.streams.follow(file, offset, length)
	s.prefetched = slices.DeleteFunc(s.prefetched, func(page int64) bool { return page < parts[0].page-download.RunPages })
	for i, p := range parts {
		parts[i].missed = p.missed || slices.Contains(s.prefetched, p.page)
	}
	s.missed = s.missed || missed
	if s.run < minRun {
		return
	}
	next, end, window := pagesIn(s.next), pagesIn(file.blob.Size), v.streams.window(s, v.Budget.Scale)
	from, to := max(s.fetched, next), min(next+window, end)
	// Waiting until a whole run is due keeps requests large.
	if s.missed && (to-from >= min(download.RunPages, window) || to == end) {
		started, reached := v.reader.Prefetch(file.paged(), from, to)
		s.prefetched, s.fetched = append(s.prefetched, started...), reached
	}
	from, to = max(s.primed, next), min(next+min(window, primedPages), end)
	s.primed = max(s.primed, to)
	if from < to && !missed {
		go func() {
			for page := from; page < to; page++ {
				v.cache.Prime(file.firstPage + page)
			}
		}()
	}
}
