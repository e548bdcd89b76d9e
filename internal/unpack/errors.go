package unpack

import (
	"errors"
	"fmt"
	"io"

	"github.com/jobcache/jobcache/internal/fault"
)

func bad(format string, args ...any) error {
	return fault.New(fault.BadArchive, format, args...)
}

// damaged explains a decoder's error. One that already has a reason keeps it.
func damaged(what string, err error) error {
	switch {
	case fault.ReasonOf(err) != fault.Internal:
		return err
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, io.EOF):
		return bad("%s is truncated; upload the archive again", what)
	default:
		return bad("%s is damaged (%s); upload the archive again", what, err.Error())
	}
}

func outside(name string) error {
	return bad("entry %s would land outside the archive's directory; pack it again with paths that stay inside", quote(name))
}

func tooManyEntries() error {
	return fault.New(fault.TooLarge, "the archive has more than %d entries, which is the limit; split it, or list it under files", maxEntries)
}

func tooManyBytes(name string) error {
	return fault.New(fault.TooLarge, "entry %s is larger than the node's filesystem allows; leave it out or split it", quote(name))
}

// quote makes an entry's name fit for a status: printable, and short.
func quote(name string) string {
	const keep = 80
	if len(name) > 2*keep {
		name = name[:keep] + "..." + name[len(name)-keep:]
	}
	return fmt.Sprintf("%q", name)
}
