//go:build isal

package inflate

/*
#cgo LDFLAGS: -lisal
#include <stdlib.h>
#include <isa-l/igzip_lib.h>

// step lends ISA-L the Go buffers for one call only, as cgo demands.
static int step(struct inflate_state *state, uint8_t *in, uint32_t in_size, uint8_t *out, uint32_t out_size) {
	state->next_in = in;
	state->avail_in = in_size;
	state->next_out = out;
	state->avail_out = out_size;
	int status = isal_inflate(state);
	state->next_in = state->next_out = NULL;
	return status;
}
*/
import "C"

import (
	"bufio"
	"errors"
	"io"
	"runtime"
	"unsafe"
)

const (
	// lookahead is the most bytes that ISA-L takes into its bit buffer before it needs them.
	lookahead = 8
	maxStep   = 1 << 30
)

var errCorrupt = errors.New("invalid Deflate data")

// Reader decodes raw Deflate streams, one after another.
type Reader struct {
	state *C.struct_inflate_state
	src   *bufio.Reader
	// fed counts bytes that ISA-L has taken and src still holds, since they may turn out to follow the stream.
	fed int
	err error
}

// NewReader returns a Reader that must be Reset before it is read.
func NewReader() *Reader {
	state := C.malloc(C.sizeof_struct_inflate_state)
	r := &Reader{state: (*C.struct_inflate_state)(state)}
	runtime.AddCleanup(r, func(state unsafe.Pointer) { C.free(state) }, state)
	return r
}

// Reset starts on the stream that src gives next. At its end, src is at the byte that follows it.
func (r *Reader) Reset(src *bufio.Reader) {
	C.isal_inflate_init(r.state)
	r.src, r.fed, r.err = src, 0, nil
}

func (r *Reader) Read(p []byte) (n int, err error) {
	for n == 0 && len(p) > 0 && r.err == nil {
		n, r.err = r.step(p[:min(len(p), maxStep)])
	}
	return n, r.err
}

func (r *Reader) step(out []byte) (int, error) {
	in, _ := r.src.Peek(r.src.Buffered())
	in = in[r.fed:]
	status := C.step(r.state, (*C.uint8_t)(unsafe.SliceData(in)), C.uint32_t(len(in)), (*C.uint8_t)(&out[0]), C.uint32_t(len(out)))
	if status != C.ISAL_DECOMP_OK {
		return 0, errCorrupt
	}
	taken, n := len(in)-int(r.state.avail_in), len(out)-int(r.state.avail_out)
	r.fed += taken
	if r.state.block_state == C.ISAL_BLOCK_FINISH {
		r.keep(int(r.state.read_in_length) / 8)
		return n, io.EOF
	}
	r.keep(lookahead)
	switch {
	case n > 0:
		return n, nil
	case taken == len(in):
		_, err := r.src.Peek(r.fed + 1)
		return 0, unexpected(err)
	case taken == 0:
		return 0, errCorrupt // It has input and room, and would never move again.
	}
	return 0, nil
}

// keep leaves at most the last n fed bytes in src.
func (r *Reader) keep(n int) {
	dropped, _ := r.src.Discard(max(r.fed-n, 0))
	r.fed -= dropped
}
