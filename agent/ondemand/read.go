package ondemand

import (
	"io"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/download"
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
	// Either cached or arriving is set. missed is whether the page had to come from the source.
	cached   *pages.File
	arriving *download.Page
	missed   bool
}

// read fills buf, which ends within the file, or splices the same bytes into reply.
func (v *view) read(file *node, offset int64, buf []byte, reply *fusemount.Reply) (err error) {
	parts, onDisk := make([]part, 0, 2), make([]fusemount.Extent, 0, 2)
	for rest, at := buf, offset; len(rest) > 0; {
		p := part{page: at / pages.Size, offset: at % pages.Size}
		length := min(int64(len(rest)), pages.Size-p.offset)
		p.into, rest, at = rest[:length], rest[length:], at+length
		v.find(file, &p)
		if p.cached != nil && p.cached.Data == nil {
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

// find looks for a page in memory and then on the disk, and otherwise requests it.
func (v *view) find(file *node, p *part) {
	p.arriving = v.reader.InMemory(file.paged(), p.page)
	if p.arriving != nil {
		p.missed = !v.cache.Has(file.firstPage + p.page)
		return
	}
	p.cached = v.cache.Open(file.firstPage + p.page)
	if p.cached == nil {
		p.arriving, p.missed = v.reader.Demand(file.paged(), p.page), true
	}
}

// copyPart fills the part's buffer. A cached page that cannot be read is dropped, and fetched again.
func (v *view) copyPart(file *node, p *part) error {
	if cached := p.cached; cached != nil {
		p.cached = nil
		err := copyPage(cached, p.offset, p.into)
		cached.Close(err)
		if err == nil {
			return nil
		}
		p.arriving, p.missed = v.reader.Demand(file.paged(), p.page), true
	}
	data, err := v.reader.Await(file.paged(), p.arriving)
	if err == nil {
		copy(p.into, data[p.offset:])
	}
	return err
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
