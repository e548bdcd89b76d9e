package revision

import (
	"iter"
	"slices"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
)

const (
	// wholeListing sorts after every path, because the byte 0xff never occurs in UTF-8.
	wholeListing = "\xff"
	maxSpans     = 4
)

// proofProgress records which files of a directory one credential has been able to read, across that directory's
// listings. A large directory may change faster than it can be proved, so a proof resumes from here instead of starting
// over.
type proofProgress struct {
	// spans is ordered from oldest to newest. Each span ends at an earlier path than the older ones.
	spans []provedSpan
	// denied is a file of the listing deniedIn that could not be read. It is tried first, so that while it is still
	// denied a check costs only one request.
	denied   content.Blob
	deniedIn string
}

// provedSpan stands for the files of the listing with this digest, up to and including a path.
type provedSpan struct{ digest, upTo string }

func (p *proofProgress) add(span provedSpan) {
	p.spans = slices.DeleteFunc(slices.Clone(p.spans), func(old provedSpan) bool { return old.upTo <= span.upTo })
	p.spans = append(p.spans[:min(len(p.spans), maxSpans-1)], span)
}

// unproved yields the files that no span covers in the same version. A span of another listing counts only while that
// listing is cached.
func (p *proofProgress) unproved(files *listing.Listing, cached func(digest string) *listing.Listing) listing.Blobs {
	remaining := files.Blobs()
	for _, span := range p.spans {
		remaining = without(remaining, span.upTo, func() *listing.Listing {
			if span.digest == files.Digest {
				return files.Share()
			}
			return cached(span.digest)
		})
	}
	return remaining
}

// without yields blobs, except those up to a path that another listing also has. open returns that listing, or nil.
func without(blobs listing.Blobs, upTo string, open func() *listing.Listing) listing.Blobs {
	return func(yield func(content.Blob, error) bool) {
		other := open()
		if other == nil {
			blobs(yield)
			return
		}
		defer other.Close()
		next, stop := iter.Pull2(other.Blobs())
		defer stop()
		known, _, more := next() // An error just ends the other listing early, so that more files are checked.
		for blob, err := range blobs {
			for more && known.Path < blob.Path {
				known, _, more = next()
			}
			if (err != nil || known != blob || blob.Path > upTo) && !yield(blob, err) {
				return
			}
		}
	}
}
