package peer

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/internal/download"
	"github.com/jobcache/jobcache/internal/peercert"
)

var frames = sync.Pool{New: func() any { return new([headerSize + maxData]byte) }}

// loan is the answer to one request.
type loan struct {
	node *Node
	// offer is nil if the node lacks the entry.
	offer    *Offer
	borrower *borrower
	grant    peercert.Grant
	ctx      context.Context
	query    url.Values
	w        http.ResponseWriter
}

func (l *loan) run(call func(*loan) (ending, error)) {
	last := newFrame(frameGone, nil)
	if l.offer != nil && l.await(l.offer.loaded) == nil && l.offer.err == nil {
		if end, err := call(l); err == nil {
			last = end.frame()
		} else if errors.Is(err, errAgain) {
			last = newFrame(frameAgain, nil)
		}
	}
	_, _ = l.w.Write(last) // A borrower that has gone needs no answer.
}

// await waits for a channel, and meanwhile tells the borrower why nothing comes. A nil channel is errGone.
func (l *loan) await(changed <-chan struct{}) error {
	interval := l.node.Beat / 2
	for {
		select {
		case <-changed:
			return nil
		default:
		}
		// A node waits only for earlier ones, whatever the broker said, so none ever waits for itself.
		if changed == nil || l.offer.ticket.Load() >= l.grant.Ticket {
			return errGone
		}
		if last, now := l.borrower.lastWait.Load(), time.Now().UnixNano(); now-last >= int64(interval) && l.borrower.lastWait.CompareAndSwap(last, now) {
			if _, err := l.w.Write(newFrame(frameWait, binary.BigEndian.AppendUint64(nil, l.offer.progress.Load()))); err != nil {
				return err
			}
		}
		if err := http.NewResponseController(l.w).Flush(); err != nil {
			return err
		}
		select {
		case <-changed:
			return nil
		case <-l.ctx.Done():
			return l.ctx.Err()
		case <-time.After(interval):
		}
	}
}

func (l *loan) blob() (*fill.Copy, error) {
	for {
		found, arrived := l.offer.Shelf.Find(l.query.Get("blob"))
		if found != nil {
			return found, nil
		}
		if err := l.await(arrived); err != nil {
			return nil, err
		}
	}
}

// piece sends the hash that was noted when the bytes came, never one of what the disk gives now.
func (l *loan) piece() (ending, error) {
	index, err := strconv.Atoi(l.query.Get("piece"))
	if err != nil {
		return ending{}, err
	}
	blob, err := l.blob()
	if err != nil {
		return ending{}, err
	}
	var file *os.File
	var sent int64
	for try := 0; ; {
		progress, changed, ok := blob.Piece(index)
		switch {
		case !ok:
			return ending{}, errGone
		case sent > 0 && progress.Try != try:
			return ending{}, errAgain
		case progress.Bytes > sent:
			if file == nil {
				if file, err = l.offer.Shelf.Open(l.query.Get("blob")); err != nil {
					return ending{}, err
				}
				defer file.Close()
			}
			err = l.send(io.NewSectionReader(file, int64(index)*download.PieceSize+sent, progress.Bytes-sent))
			sent, try = progress.Bytes, progress.Try
		case progress.Hash != download.Hash{}:
			return ending{hash: progress.Hash, final: progress.Final}, nil
		default:
			err = l.await(changed)
		}
		if err != nil {
			return ending{}, err
		}
	}
}

func (l *loan) has() (ending, error) {
	index, err := strconv.Atoi(l.query.Get("piece"))
	if blob, _ := l.offer.Shelf.Find(l.query.Get("blob")); blob != nil && err == nil {
		if progress, _, ok := blob.Piece(index); ok && progress.Hash != (download.Hash{}) {
			return ending{}, nil
		}
	}
	return ending{}, errGone
}

func (l *loan) summary() (ending, error) {
	blob, err := l.blob()
	for err == nil {
		summary, changed := blob.Summary()
		if summary == nil {
			err = l.await(changed)
			continue
		}
		text, err := json.Marshal(summary)
		if err != nil {
			return ending{}, err
		}
		return ending{}, l.send(io.NewSectionReader(bytes.NewReader(text), 0, int64(len(text))))
	}
	return ending{}, err
}

func (l *loan) listing() (ending, error) {
	if err := l.await(l.offer.listed); err != nil {
		return ending{}, err
	}
	file, err := l.offer.meta.Open(listingName)
	if err != nil {
		return ending{}, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return ending{}, err
	}
	return ending{}, l.send(io.NewSectionReader(file, 0, info.Size()))
}

func (l *loan) send(data *io.SectionReader) error {
	for left := data.Size(); left > 0; left -= maxData {
		if err := l.sendFrame(data, min(left, maxData)); err != nil {
			return err
		}
	}
	return nil
}

func (l *loan) sendFrame(data io.Reader, length int64) error {
	select {
	case l.borrower.turns <- struct{}{}:
		defer func() { <-l.borrower.turns }()
	case <-l.ctx.Done():
		return l.ctx.Err()
	}
	buffer := frames.Get().(*[headerSize + maxData]byte)
	frame := putHeader(buffer[:headerSize+length], frameData)
	_, err := io.ReadFull(data, frame[headerSize:])
	if err == nil {
		_, err = l.w.Write(frame)
	}
	if err == nil { // After a failed write, net/http may still be reading the buffer.
		frames.Put(buffer)
		l.node.sent(length)
	}
	return err
}
