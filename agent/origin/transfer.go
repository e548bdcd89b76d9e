package origin

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	bufferSize = 256 << 10
	// minProgress is the fewest bytes that count as progress, so that a source cannot drip for ever.
	minProgress = 64 << 10
)

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// transfer is one Read, through all of its tries.
type transfer struct {
	Request
	origin *Origin
	to     io.Writer
	// written is how much of the range has been written, and furthest the most that it has ever been.
	written, furthest int64
	// refused is the session that the last try was refused with.
	refused *Session
}

// attempt is how one try went.
type attempt struct {
	err     error
	session *Session
	// responded is true if the source began a response. local is true if it was the writer that failed.
	responded, local bool
	// gained counts the bytes that no earlier try brought.
	gained int64
	// silent is how long the source had made no progress when the try was cancelled for that.
	silent time.Duration
}

// try makes a request for the part of the range that is still missing.
func (t *transfer) try(ctx context.Context) (result attempt) {
	if t.origin.mustPause() {
		return attempt{err: errPaused}
	}
	result.session, result.err = t.origin.useSession(ctx, t.refused)
	if result.err != nil {
		return result
	}
	defer result.session.requests.Done()
	if t.Restart != nil && t.written > 0 {
		t.Restart()
		t.written = 0
	}
	// Only a response that ends well shows that the bytes are the pinned ones, so the last is asked for again if need be.
	from := t.Offset + t.written
	if t.written > 0 && (t.written == t.Length || from >= t.Blob.Size && t.Length < 0) {
		from--
	}
	t.request(ctx, from, &result)
	if errors.Is(result.err, source.ErrNoRanges) && t.Length < 0 && from > 0 {
		t.request(ctx, 0, &result)
	}
	switch t.refused = nil; {
	case result.err == nil:
		t.origin.progressed()
	case fault.ReasonOf(result.err) == fault.AccessDenied:
		t.refused = result.session
	case errors.Is(result.err, source.ErrNoRanges) && t.Length < 0:
		result.local = true // The answer will not change.
		result.err = fault.New(fault.SourceUnavailable,
			"the source answered a request for the whole with a part: check the server, and any proxy before it")
	}
	return result
}

// request reads from an offset to the end of the range.
func (t *transfer) request(parent context.Context, from int64, result *attempt) {
	ctx, cancel := context.WithCancelCause(parent)
	defer cancel(nil)
	length := t.Length
	if length >= 0 {
		length -= from - t.Offset
		t.origin.cancelOnPause(ctx, cancel)
	}
	stall, began := t.origin.config.Timeouts.Stall, time.Now()
	watchdog := time.AfterFunc(stall, func() { cancel(errStalled) })
	defer watchdog.Stop()

	body, err := t.origin.firstByte.Open(
		ctx, result.session.Source, t.Blob, from, length, watchdog, stall, t.origin.config.Timeouts.FirstByte)
	silent := max(stall, time.Since(began).Truncate(time.Second))
	if err == nil {
		defer body.Close()
		t.origin.served.Store(true)
		if t.Opened != nil {
			t.Opened()
		}
		result.responded, silent = true, stall
		err = t.receive(ctx, from, &stallDetector{body: body, watchdog: watchdog, timeout: stall}, result)
	}
	if err != nil && !result.local && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if errors.Is(err, errStalled) {
		result.silent = silent
		err = fault.New(fault.SourceUnavailable,
			"the source sent nothing, or next to nothing, for %v: check the server, and the network to it", silent)
	}
	result.err = err
}

var errStalled = errors.New("the source has stalled")

// receive reads a response that starts at offset at, and writes the bytes that are new.
func (t *transfer) receive(ctx context.Context, at int64, body io.Reader, result *attempt) (err error) {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	end := t.Offset + t.Length
	if t.Length < 0 {
		end = t.Blob.Size
		body = t.origin.slowInPauses(ctx, body, end)
	}
	for err == nil {
		// Large writes cost less. Those who follow the download get what has come at least once in each Stall.
		var n int
		for more := 0; n < bufferSize && err == nil; n += more {
			more, err = body.Read(buffer[n:])
			if more > 0 && at+int64(n+more) >= t.Offset+t.furthest+minProgress {
				t.origin.progressed()
			}
		}
		t.origin.config.Received(int64(n))
		repeated := min(t.Offset+t.written-at, int64(n))
		at += int64(n)
		if end >= 0 && at > end {
			return source.Changed("it has grown")
		}
		if _, err := t.to.Write(buffer[repeated:n]); err != nil {
			result.local = true
			return err
		}
		t.written += int64(n) - repeated
		result.gained += max(t.written-t.furthest, 0)
		t.furthest = max(t.furthest, t.written)
	}
	if err != io.EOF { // An error that only wraps io.EOF is a broken connection.
		return err
	}
	if at < max(end, t.Offset+t.written) {
		return fault.New(fault.SourceUnavailable,
			"the source stopped sending at byte %d: check the server, and any proxy before it", at)
	}
	return nil
}

// stallDetector fires the watchdog if minProgress bytes take longer than the timeout to read.
// It counts only the time that it waits for the source, so that a slow disk or a pause is no stall.
type stallDetector struct {
	body     io.Reader
	watchdog *time.Timer
	timeout  time.Duration
	// waited and received count since the last progress.
	waited   time.Duration
	received int
}

func (d *stallDetector) Read(p []byte) (int, error) {
	start := time.Now()
	d.watchdog.Reset(d.timeout - d.waited)
	n, err := d.body.Read(p)
	d.watchdog.Stop()
	d.waited += time.Since(start)
	d.received += n
	if d.received >= minProgress {
		d.waited, d.received = 0, 0
	}
	return n, err
}
