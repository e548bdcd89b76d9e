// Package download fetches one blob into a file: in parallel ranges, through cuts, stalls and
// throttling, hashing the bytes as they pass. A reader can follow behind it.
package download

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// MaxRanges is the most ranges of one blob that are in flight at once.
const MaxRanges = 16

// Request says what to fetch, and where to.
type Request struct {
	From source.Opener
	// Peers, if set, are asked first.
	Peers Peers
	Blob  content.Blob
	// File is open for reading and writing, and may hold anything. The caller closes it after the download.
	File *os.File
	// Gate paces the connections. Downloads from one source may share it.
	Gate *Gate
	// Journal is where to note finished pieces, so that a later try can resume. Empty for nowhere.
	// It outlasts the download: remove it once File is no longer to be resumed.
	Journal string
	// Verified says that the caller checks a digest of the whole, so parts of a blob with no Version may be joined.
	Verified bool
	// Durable starts write-back early, for a File that is going to be flushed.
	Durable bool
	// Fetched, if set, is told of bytes as they arrive from the source, from several goroutines.
	Fetched func(bytes int64)
	// Grow, if set, is asked before File grows beyond Blob.Size. Its error ends the download.
	Grow func(bytes int64) error
	// Began, if set, is given the download before it starts.
	Began func(*Download)
}

// Result describes the bytes in the file.
type Result struct {
	Size   int64
	Pieces Pieces
}

// Download is a fetch under way.
type Download struct {
	Request
	// joinable is false if nothing would tell that two responses are of different bytes.
	joinable bool
	journal  *journal
	// room is how far the file may grow without asking, and furthest how far a stream has ever come.
	room, furthest int64
	done           chan struct{}
	// final counts the pieces from peers whose own download had ended well.
	final atomic.Int64

	mu      sync.Mutex
	changed sync.Cond
	// spans is what has yet to be vouched for, in order. All before spans[0].pos is in the file, and stays as it is until a restart.
	spans    []*span
	size     int64
	pieces   Pieces
	restarts int
	ended    bool
	err      error
	// expected is what a peer says of the whole blob.
	expected *Summary
	// voided counts, by piece, the times that a peer's bytes were dropped. watched is what other nodes wait for.
	voided  map[int]int
	watched map[int]chan struct{}
}

// Fetch downloads the blob. After an error the file holds nothing to rely on.
func Fetch(ctx context.Context, request Request) (Result, error) {
	d := newDownload(request)
	d.end(d.run(ctx))
	return d.Wait()
}

// Start is Fetch in the background. Cancel ctx to stop it, and Wait before closing the file.
func Start(ctx context.Context, request Request) *Download {
	d := newDownload(request)
	go func() { d.end(d.run(ctx)) }()
	return d
}

func newDownload(request Request) *Download {
	d := &Download{Request: request, joinable: request.Blob.Version != "" || request.Verified, room: max(request.Blob.Size, 0), done: make(chan struct{})}
	d.changed.L = &d.mu
	if !d.joinable {
		d.Blob.Size = content.UnknownSize
	}
	if d.Began != nil {
		d.Began(d)
	}
	return d
}

// Done is closed once Wait would not block.
func (d *Download) Done() <-chan struct{} { return d.done }

// Wait blocks until the download has ended and no longer touches the file.
func (d *Download) Wait() (Result, error) {
	<-d.done
	if d.err != nil {
		return Result{}, d.err
	}
	return Result{Size: d.size, Pieces: d.pieces}, nil
}

// update changes what readers can see.
func (d *Download) update(change func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
	d.changed.Broadcast()
}

func (d *Download) end(err error) {
	d.update(func() {
		d.ended, d.err = true, err
		for index := range d.watched {
			d.wake(index)
		}
	})
	close(d.done)
}

func (d *Download) run(ctx context.Context) (err error) {
	if err := preallocate(d.File, d.room); err != nil {
		return err
	}
	pieces := make(Pieces, pieceCount(max(d.Blob.Size, 0)))
	if d.Journal != "" && d.Blob.Size > oneRequest {
		if d.journal, err = resume(ctx, d.Journal, d.Blob, d.File, pieces); err != nil {
			return err
		}
	}
	if err = d.borrow(ctx, pieces); errors.Is(err, ErrNoPeers) {
		err = d.fetchFromSource(ctx, pieces)
	}
	// Pieces that came while the source was changing may be of either version. Those of a peer's whole copy came before.
	err = errors.Join(err, d.journal.close(fault.ReasonOf(err) == fault.SourceChanged && !d.onlyFinalPieces()))
	if err != nil {
		return err
	}
	return trim(d.File, d.size)
}

func (d *Download) fetchFromSource(ctx context.Context, pieces Pieces) (err error) {
	if d.Blob.Size <= oneRequest {
		err = d.stream(ctx, d.restOfStream())
	} else {
		err = d.fetchLarge(ctx, pieces)
	}
	if err != nil {
		return err
	}
	return d.confirm(ctx)
}

func (d *Download) fetchLarge(ctx context.Context, pieces Pieces) error {
	spans := plan(d.Blob.Size, pieces)
	d.update(func() { d.spans, d.pieces, d.size = spans, pieces, d.Blob.Size })

	if err := d.fetchRanges(ctx, spans); !errors.Is(err, source.ErrNoRanges) {
		return err
	}
	// The first gap goes on to the end, so that no byte that a reader has seen is written again.
	var rest *span
	d.update(func() {
		d.spans = d.spans[:1]
		rest = d.spans[0]
		rest.end = d.Blob.Size
	})
	return d.stream(ctx, rest)
}

// fetchRanges takes spans in order. It opens only two until the source has shown that it serves ranges,
// as one that does not answers each with the whole blob.
func (d *Download) fetchRanges(ctx context.Context, spans []*span) error {
	const scouts = 2
	group, ctx := errgroup.WithContext(ctx)
	var (
		taken atomic.Int64
		widen sync.Once
		work  func() error
	)
	served := func() {
		widen.Do(func() {
			for range min(MaxRanges, len(spans)) - scouts {
				group.Go(work)
			}
		})
	}
	work = func() error {
		for next := taken.Add(1) - 1; next < int64(len(spans)); next = taken.Add(1) - 1 {
			s := spans[next]
			err := d.Gate.persist(ctx, func() attempt {
				ctx, stop := d.Gate.untilPaused(ctx)
				defer stop()
				from := s.resumeAt()
				return d.transfer(ctx, s, from, s.end-from, served)
			})
			if err == nil {
				err = d.finish(s)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	for range scouts {
		group.Go(work)
	}
	return group.Wait()
}

// stream reads from s to the end of the blob over one connection at a time.
func (d *Download) stream(ctx context.Context, s *span) error {
	err := d.Gate.persist(ctx, func() attempt {
		if !d.joinable && s.pos > 0 {
			d.update(func() {
				*s = span{end: s.end}
				d.restarts++
			})
		}
		if from := s.resumeAt(); from > 0 {
			if resumed := d.transfer(ctx, s, from, -1, nil); !errors.Is(resumed.err, source.ErrNoRanges) {
				return resumed
			}
		}
		return d.transfer(ctx, s, 0, -1, nil)
	})
	if errors.Is(err, source.ErrNoRanges) {
		return fault.New(fault.SourceUnavailable, "the source answered a request for the whole with a part: check the server, and any proxy before it")
	}
	if err != nil {
		return err
	}
	return d.finish(s)
}

// confirm asks once more for the version of a large blob. A web server labels a response when it starts,
// so a file that is overwritten in place goes on flowing under its old label.
func (d *Download) confirm(ctx context.Context) error {
	if d.size <= oneRequest || d.Blob.Version == "" || d.Verified {
		return nil
	}
	err := d.Gate.persist(ctx, func() attempt { return d.transfer(ctx, &span{pos: 1, end: 1}, 0, 1, nil) })
	if errors.Is(err, source.ErrNoRanges) {
		return nil
	}
	return err
}

// finish makes final the pieces of a span for which the source has vouched.
func (d *Download) finish(s *span) error {
	first, hashes := int(s.start/PieceSize), s.hasher.finish()
	s.hasher = pieceHasher{}
	d.update(func() {
		if missing := first + len(hashes) - len(d.pieces); missing > 0 {
			d.pieces = append(d.pieces, make(Pieces, missing)...)
		}
		copy(d.pieces[first:], hashes)
		d.size = max(d.size, s.pos)
		s.finished = true
		for i := range hashes {
			d.wake(first + i)
		}
		for len(d.spans) > 0 && d.spans[0].finished {
			d.spans = d.spans[1:]
		}
	})
	return d.journal.add(first, hashes)
}
