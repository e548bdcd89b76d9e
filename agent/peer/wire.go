package peer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/jobcache/jobcache/internal/download"
)

// The calls. Each is a GET over HTTP/2, about the entry that the caller's certificate names.
const (
	// pathPiece takes a blob's name and a piece's index, and gives the piece as it comes.
	pathPiece = "/peer/v1/piece"
	// pathHas takes the same, and ends well, with no data, if the piece is whole now.
	pathHas = "/peer/v1/has"
	// pathSummary takes a blob's name, and gives a download.Summary as JSON.
	pathSummary = "/peer/v1/summary"
	// pathListing gives a directory's listing, as package listing packs it.
	pathListing = "/peer/v1/listing"
)

// An answer is a run of frames: a kind, a big-endian length of four bytes, and that many bytes.
const (
	frameData = 'D'
	// frameWait says that the sender has nothing yet. It holds a number that changes while the sender's own fetch advances.
	frameWait = 'W'
	// frameEnd is the last of a good answer. It holds a piece's hash, and 1 if the sender's download has ended well.
	frameEnd = 'E'
	// frameAgain says that the data so far is void, but that another request may work.
	frameAgain = 'A'
	// frameGone says that the sender does not have what was asked for, and will not.
	frameGone = 'G'

	headerSize = 5
	maxData    = 128 << 10
	waitSize   = 8
	endSize    = len(download.Hash{}) + 1
)

var (
	errAgain     = errors.New("it has dropped what it sent")
	errGone      = errors.New("it does not have the bytes")
	errMalformed = errors.New("its answer is malformed")
)

// putHeader completes a frame whose payload is in place.
func putHeader(frame []byte, kind byte) []byte {
	frame[0] = kind
	binary.BigEndian.PutUint32(frame[1:], uint32(len(frame)-headerSize))
	return frame
}

func newFrame(kind byte, payload []byte) []byte {
	return putHeader(append(make([]byte, headerSize, headerSize+len(payload)), payload...), kind)
}

// ending is what a frameEnd holds.
type ending struct {
	hash  download.Hash
	final bool
}

func (e ending) frame() []byte {
	frame := newFrame(frameEnd, append(e.hash[:], 0))
	if e.final {
		frame[len(frame)-1] = 1
	}
	return frame
}

// answer reads the data out of frames. It returns io.EOF only after a frameEnd.
type answer struct {
	frames io.Reader
	// room is how much more data may come.
	room   int64
	waited func(progress uint64)

	// left is the rest of the current frameData.
	left    int64
	ending  ending
	err     error
	scratch [endSize]byte
}

func (a *answer) Read(p []byte) (n int, err error) {
	for a.left == 0 && a.err == nil {
		a.err = a.next()
	}
	if a.err != nil {
		return 0, a.err
	}
	n, err = a.frames.Read(p[:min(int64(len(p)), a.left)])
	if a.left -= int64(n); err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	a.err = err
	return n, err
}

// next reads up to the next data.
func (a *answer) next() error {
	header, err := a.take(headerSize)
	if err != nil {
		return err
	}
	switch kind, length := header[0], int64(binary.BigEndian.Uint32(header[1:])); {
	case kind == frameData && length > 0 && length <= min(maxData, a.room):
		a.left, a.room = length, a.room-length
		return nil
	case kind == frameWait && length == waitSize:
		payload, err := a.take(waitSize)
		if err == nil {
			a.waited(binary.BigEndian.Uint64(payload))
		}
		return err
	case kind == frameEnd && length == int64(endSize):
		payload, err := a.take(endSize)
		if err != nil {
			return err
		}
		a.ending = ending{hash: download.Hash(payload), final: payload[endSize-1] == 1}
		return io.EOF
	case kind == frameAgain && length == 0:
		return errAgain
	case kind == frameGone && length == 0:
		return errGone
	default:
		return fmt.Errorf("%w: a frame of kind %q has %d bytes", errMalformed, kind, length)
	}
}

func (a *answer) take(n int) ([]byte, error) {
	_, err := io.ReadFull(a.frames, a.scratch[:n])
	if err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	return a.scratch[:n], err
}
