package revision

import (
	"iter"
	"slices"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
)

const (
	// wholeListing sorts after every path, as it is not UTF-8.
	wholeListing = "\xff"
	maxSpans     = 4
)

// proofProgress is what one credential has read of one directory, in any of its listings. A large directory
// may change faster than it can be proved, so a proof goes on from here and does not start over.
type proofProgress struct {
	// spans has the newest last. Each ends before those that precede it.
	spans []provedSpan
	// denied is a file of the listing deniedIn. It is tried first, so that a refusal costs one request for each check.
	denied   content.Blob
	deniedIn string
}

// provedSpan is a listing's files up to and including a path.
type provedSpan struct{ digest, upTo string }

func (p *proofProgress) add(span provedSpan) {
	p.spans = slices.DeleteFunc(slices.Clone(p.spans), func(old provedSpan) bool { return old.upTo <= span.upTo })
	p.spans = append(p.spans[:min(len(p.spans), maxSpans-1)], span)
}

// unproved yields the files that no span has in the same version. A span of another listing counts only while that is cached.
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

// without leaves out the blobs that another listing has too, up to a path. open may return nil.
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
		known, _, more := next() // An error ends the other listing, which only costs requests.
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
