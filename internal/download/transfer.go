package download

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const bufferSize = 256 << 10

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// attempt is how one request went.
type attempt struct {
	err error
	// refused is true if the request did not get as far as a body.
	refused bool
	// gained counts the bytes that no earlier request brought.
	gained int64
	// silent is how long the source had sent nothing when we hung up.
	silent time.Duration
}

// transfer makes one request, and adds to s what it brings from s.pos on. If set, served is called once
// the source has agreed to start past 0.
func (d *Download) transfer(parent context.Context, s *span, from, length int64, served func()) attempt {
	ctx, hangUp := context.WithCancel(parent)
	defer hangUp()
	stall := d.Gate.timings.Stall
	watchdog := time.AfterFunc(stall, hangUp)
	defer watchdog.Stop()

	var result attempt
	began := time.Now()
	body, err := d.Gate.firstByte.Open(ctx, d.From, d.Blob, from, length, watchdog, stall, source.FirstByteTimeout)
	silent := stall
	if err == nil {
		defer body.Close()
		if served != nil && from > 0 {
			served()
		}
		watched := &watchedReader{ctx: ctx, body: body, watchdog: watchdog, stall: stall}
		result.gained, err = d.receive(s, from, d.slowInPauses(ctx, watched, length))
	} else {
		result.refused = true
		silent = max(stall, time.Since(began).Truncate(time.Second))
	}
	_, ours := err.(localError) //nolint:errorlint // receive returns it bare.
	switch {
	case err == nil || ours:
	case parent.Err() != nil:
		err = context.Cause(parent)
	case ctx.Err() != nil:
		result.silent = silent
		err = fault.New(fault.SourceUnavailable, "the source sent nothing for %v: check the server, and the network to it", silent)
	}
	result.err = err
	return result
}

// localError is a failure of the disk or of Grow, which a stall at the same moment must not hide.
type localError struct{ error }

func (e localError) Unwrap() error { return e.error }

// watchedReader runs the watchdog only while it waits for the source, so that a slow disk is no stall.
type watchedReader struct {
	ctx      context.Context
	body     io.Reader
	watchdog *time.Timer
	stall    time.Duration
}

func (r *watchedReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	r.watchdog.Reset(r.stall)
	defer r.watchdog.Stop()
	return r.body.Read(p)
}

// receive reads body, which starts at offset at, to its end.
func (d *Download) receive(s *span, at int64, body io.Reader) (gained int64, err error) {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	known := s.pos
	if !d.joinable {
		known = d.furthest
		defer func() { d.furthest = max(d.furthest, s.pos) }()
	}
	for err == nil {
		filled := 0
		for filled < bufferSize && err == nil {
			var n int
			n, err = body.Read(buffer[filled:])
			if filled += n; n > 0 && at+int64(filled) > known {
				d.Gate.progressed()
			}
		}
		if filled > 0 && d.Fetched != nil {
			d.Fetched(int64(filled))
		}
		repeated := min(s.pos-at, int64(filled))
		if at += int64(filled); s.end >= 0 && at > s.end {
			return gained, source.Changed("it has grown")
		}
		if err := d.write(s, buffer[repeated:filled]); err != nil {
			return gained, localError{err}
		}
		gained = max(s.pos-known, 0)
	}
	if err != io.EOF { // An error that only wraps io.EOF vouches for nothing.
		return gained, err
	}
	if at < max(s.end, s.pos) {
		return gained, fault.New(fault.SourceUnavailable, "the source stopped sending at byte %d: check the server, and any proxy before it", at)
	}
	return gained, nil
}

func (d *Download) write(s *span, data []byte) error {
	if len(data) == 0 {
		return nil
	}
	end := s.pos + int64(len(data))
	if s.end < 0 && end > d.room && d.Grow != nil {
		if err := d.Grow(end - d.room); err != nil {
			return err
		}
		d.room = end
	}
	if _, err := d.File.WriteAt(data, s.pos); err != nil {
		return err
	}
	s.hasher.write(data)
	if piece := s.pos / PieceSize; d.Durable && end/PieceSize > piece {
		startWriteBack(d.File, piece*PieceSize, PieceSize)
	}
	d.update(func() {
		d.wake(int(s.pos / PieceSize))
		d.wake(int(end / PieceSize))
		s.pos, s.hashed = end, s.hasher.done
	})
	return nil
}
