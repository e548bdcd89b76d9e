package origin

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http/httptrace"
	"time"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// transfer is one Read, through all of its tries.
type transfer struct {
	Request
	origin *Origin
	to     io.Writer
	// written is how much of the range has been written, and furthest the most that it has ever been.
	written, furthest int64
	// refused is the session that the last try was refused with.
	refused *Session
	// replacements counts the tries that were ended for being slower than others.
	replacements int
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
	stall := t.origin.config.Timeouts.Stall
	watchdog := time.AfterFunc(stall, func() { cancel(errStalled) })
	defer watchdog.Stop()
	ctx, f := t.newFlow(ctx, cancel, from)
	t.origin.flows.add(f)
	defer t.origin.flows.remove(f)
	t.origin.config.Meter.Enter(stage.Source)
	defer t.origin.config.Meter.Leave(stage.Source)

	body, err := t.origin.firstByte.Open(
		ctx, result.session.Source, t.Blob, from, length, watchdog, stall, t.origin.config.Timeouts.FirstByte)
	silent := max(stall, time.Since(f.began).Truncate(time.Second))
	if err == nil {
		defer body.Close()
		t.origin.served.Store(true)
		f.responded.Store(true)
		t.origin.limiter.responded(time.Since(f.began))
		if t.Opened != nil {
			t.Opened()
		}
		result.responded, silent = true, stall
		watched := &watchedBody{transfer: t, flow: f, body: body, at: from, mark: t.Offset + t.furthest, watchdog: watchdog}
		err = t.receive(ctx, from, watched, result)
	}
	if err != nil && !result.local && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if errors.Is(err, errSlow) || errors.Is(err, errUnanswered) {
		t.replacements++
		if address := f.address.Load(); address != nil {
			t.origin.addresses.Slow(*address)
		}
	}
	if errors.Is(err, errStalled) {
		result.silent = silent
		err = fault.New(fault.SourceUnavailable,
			"the source sent nothing, or next to nothing, for %v: check the server, and the network to it", silent)
	}
	result.err = err
}

var errStalled = errors.New("the source has stalled")

// minProgress returns the fewest bytes that count as progress, so that a source cannot drip for ever.
// A small blob needs fewer, since it arrives within minutes even then.
func (t *transfer) minProgress() int64 {
	const least, most, steps = 1 << 10, 64 << 10, 40
	if t.Blob.Size < 0 {
		return most
	}
	return min(max(t.Blob.Size/steps, least), most)
}

// end returns the offset at which the range ends. It is negative if that is not known.
func (t *transfer) end() int64 {
	if t.Length < 0 {
		return t.Blob.Size
	}
	return t.Offset + t.Length
}

// newFlow returns the context for a request, with which the flow learns the address that it has reached.
func (t *transfer) newFlow(ctx context.Context, cancel context.CancelCauseFunc, from int64) (context.Context, *flow) {
	f := &flow{began: time.Now(), length: t.end() - from}
	// A large stream is from a source that has no ranges, and would have to begin again.
	if t.replacements < maxReplacements && (t.Length >= 0 || t.Restart == nil && t.end() > 0 && t.end() <= smallStream) {
		f.replace = cancel
	}
	return httptrace.WithClientTrace(t.origin.addresses.Context(ctx), &httptrace.ClientTrace{
		GotConn: func(got httptrace.GotConnInfo) {
			if remote, ok := got.Conn.RemoteAddr().(*net.TCPAddr); ok {
				f.address.Store(new(remote.AddrPort().Addr()))
			}
		},
	}), f
}

// receive reads a response that starts at offset at, and writes the bytes that are new.
func (t *transfer) receive(ctx context.Context, at int64, body io.Reader, result *attempt) error {
	config, end := &t.origin.config, t.end()
	if t.Length < 0 {
		body = t.origin.slowInPauses(ctx, body, end)
	}
	use := func(block []byte) error {
		config.Received(int64(len(block)))
		repeated := min(t.Offset+t.written-at, int64(len(block)))
		if at += int64(len(block)); end >= 0 && at > end {
			return source.Changed("it has grown")
		}
		config.Meter.Move(stage.Source, stage.Bandwidth)
		err := config.Budget.Bandwidth.Wait(ctx, config.User, int64(len(block)))
		config.Meter.Leave(stage.Bandwidth) // The writer has stages of its own.
		defer config.Meter.Enter(stage.Source)
		if err != nil {
			return err
		}
		if _, err := t.to.Write(block[repeated:]); err != nil {
			result.local = true
			return err
		}
		t.written += int64(len(block)) - repeated
		result.gained += max(t.written-t.furthest, 0)
		t.furthest = max(t.furthest, t.written)
		return nil
	}
	err := blob.ReadBlocks(body, t.origin.Followed, func(block []byte) error {
		return t.origin.limiter.Local(func() error { return use(block) })
	})
	if err != io.EOF { //nolint:errorlint // An error that only wraps io.EOF is a broken connection.
		return err
	}
	if at < max(end, t.Offset+t.written) {
		return fault.New(fault.SourceUnavailable,
			"the source stopped sending at byte %d: check the server, and any proxy before it", at)
	}
	return nil
}

// watchedBody counts a response's bytes as they arrive, and fires the watchdog if minProgress bytes take too long.
// It counts only the time that it waits for the source, so that a slow disk or a pause is no stall.
type watchedBody struct {
	*transfer
	flow *flow
	body io.Reader
	// at is the offset in the blob. mark is the offset of the last progress, which only bytes that are new make.
	at, mark int64
	watchdog *time.Timer
	// waited and received count since the last progress.
	waited   time.Duration
	received int64
}

func (b *watchedBody) Read(p []byte) (int, error) {
	start := time.Now()
	b.watchdog.Reset(b.origin.config.Timeouts.Stall - b.waited)
	b.flow.reading.Store(true)
	n, err := b.body.Read(p)
	b.flow.reading.Store(false)
	b.watchdog.Stop()
	b.flow.received.Add(int64(n))
	b.origin.limiter.Received(n)
	if b.at += int64(n); b.at >= b.mark+b.minProgress() {
		b.mark = b.at
		b.origin.progressed()
	}
	b.waited += time.Since(start)
	if b.received += int64(n); b.received >= b.minProgress() {
		b.waited, b.received = 0, 0
	}
	return n, err
}
