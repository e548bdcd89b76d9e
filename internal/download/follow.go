package download

import (
	"errors"
	"io"
)

// ErrRestarted is what a Reader returns if the download has begun again, perhaps with other bytes.
// Drop what was read, and Follow anew. It happens only to a blob that has no Version and is not Verified.
var ErrRestarted = errors.New("the download began again")

// Reader reads a download's bytes in order, waiting for those that have yet to come.
// They can be trusted only once it has returned io.EOF, or Wait has succeeded.
type Reader struct {
	download *Download
	restarts int
	pos      int64
}

// Follow returns a Reader from the first byte. A download may have many, and never waits for them.
func (d *Download) Follow() *Reader {
	d.mu.Lock()
	defer d.mu.Unlock()
	return &Reader{download: d, restarts: d.restarts}
}

// Read returns the download's error as soon as there is one.
func (r *Reader) Read(p []byte) (int, error) {
	available, err := r.await()
	if err != nil {
		return 0, err
	}
	n, err := r.download.File.ReadAt(p[:min(int64(len(p)), available)], r.pos)
	if r.Stale() {
		return 0, ErrRestarted
	}
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF // Someone has cut the file short.
	}
	r.pos += int64(n)
	return n, err
}

// Stale reports whether the download has begun again since Follow.
func (r *Reader) Stale() bool {
	r.download.mu.Lock()
	defer r.download.mu.Unlock()
	return r.download.restarts != r.restarts
}

func (r *Reader) await() (available int64, err error) {
	d := r.download
	d.mu.Lock()
	defer d.mu.Unlock()
	for {
		prefix := d.size
		if len(d.spans) > 0 {
			prefix = d.spans[0].pos
		}
		switch {
		case d.err != nil:
			return 0, d.err
		case d.restarts != r.restarts:
			return 0, ErrRestarted
		case r.pos < prefix:
			return prefix - r.pos, nil
		case d.ended:
			return 0, io.EOF
		}
		d.changed.Wait()
	}
}
