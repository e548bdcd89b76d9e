package ondemand

import (
	"io"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/fusemount"
	"github.com/jobcache/jobcache/agent/store/pages"
)

// minSplice is the size from which passing a file's pages through a pipe costs less than copying them.
const minSplice = 64 << 10

// part is what a read takes from one page.
type part struct {
	// page counts from the file's first, and offset from the page's start.
	page, offset int64
	into         []byte
	// Either cached or flight is set. missed is whether the page had to come from the source.
	cached *pages.File
	flight *flight
	missed bool
}

// read fills buf, which ends within the file, or splices the same bytes into reply.
func (v *view) read(file *node, offset int64, buf []byte, reply *fusemount.Reply) (err error) {
	parts, onDisk := make([]part, 0, 2), make([]fusemount.Extent, 0, 2)
	for rest, at := buf, offset; len(rest) > 0; {
		p := part{page: at / pages.Size, offset: at % pages.Size}
		length := min(int64(len(rest)), pages.Size-p.offset)
		p.into, rest, at = rest[:length], rest[length:], at+length
		if v.find(file, &p); p.cached != nil && p.cached.Data == nil {
			onDisk = append(onDisk, fusemount.Extent{FD: p.cached.FD, Offset: p.offset, Length: len(p.into)})
		}
		parts = append(parts, p)
	}
	v.readAhead(file, offset, int64(len(buf)), parts)

	spliced := len(onDisk) == len(parts) && len(buf) >= minSplice && reply.Splice(onDisk)
	for i := range parts {
		p := &parts[i]
		if !spliced && err == nil {
			err = v.copyPart(file, p)
		}
		if p.cached != nil {
			p.cached.Close(nil)
		}
		if err == nil || p.missed {
			v.Metrics.ReadOnDemand(int64(len(p.into)), !p.missed)
		}
	}
	return err
}

// find looks for a page in memory, then on the disk, and else starts to fetch it.
func (v *view) find(file *node, p *part) {
	id := v.pageID(file, p.page)
	if p.flight = v.flights.find(id); p.flight == nil {
		if p.cached = v.pages.Open(id.number); p.cached != nil {
			return
		}
		p.flight, p.missed = v.demand(file, p.page), true
	}
	p.missed = p.missed || !v.pages.Has(id.number)
}

// copyPart gives up only once a fetch with this view's own credentials has failed.
func (v *view) copyPart(file *node, p *part) error {
	if p.cached != nil {
		err := copyPage(p.cached, p.offset, p.into)
		p.cached.Close(err)
		if p.cached = nil; err == nil {
			return nil
		}
		p.flight, p.missed = v.demand(file, p.page), true
	}
	for {
		select {
		case <-p.flight.done:
		case <-p.flight.doubtedBy(v):
			p.flight = v.demand(file, p.page)
			continue
		}
		if p.flight.err == nil {
			copy(p.into, p.flight.data[p.offset:])
			return nil
		}
		if p.flight.by == v {
			return p.flight.err
		}
		p.flight = v.demand(file, p.page)
	}
}

func copyPage(page *pages.File, offset int64, into []byte) error {
	var n int
	var err error
	if page.Data == nil {
		n, err = unix.Pread(page.FD, into, offset)
	} else if offset < int64(len(page.Data)) {
		n = copy(into, page.Data[offset:])
	}
	if err == nil && n < len(into) {
		err = io.ErrUnexpectedEOF
	}
	return err
}
