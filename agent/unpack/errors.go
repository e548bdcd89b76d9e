package unpack

import (
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/fault"
)

const listUnderFiles = "to serve it as it is, list it under files"

func badArchive(format string, args ...any) error {
	return fault.New(fault.BadArchive, format, args...)
}

// damaged explains a decoder's error. One that already has a reason keeps it.
func damaged(what string, err error) error {
	switch {
	case fault.ReasonOf(err) != fault.Internal:
		return err
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, io.EOF):
		return badArchive("%s is truncated; upload the archive again", what)
	default:
		return badArchive("%s is damaged (%s); upload the archive again", what, err.Error())
	}
}

func outside(name string) error {
	return badArchive("entry %s would land outside the archive's directory; pack it again with paths that stay inside", quote(name))
}

func tooManyEntries() error {
	return fault.New(fault.TooLarge,
		"the archive has more than %d entries, which is the limit; split it, or list it under files", maxEntries)
}

func tooManyBytes(name string) error {
	return fault.New(fault.TooLarge,
		"entry %s is larger than the node's filesystem allows; leave it out or split it", quote(name))
}

func nameTooLong(name string) error {
	const limits = "the limits are 255 bytes an element and 4095 in all"
	return badArchive("entry %s has a name or link that is too long (%s); shorten it", quote(name), limits)
}

// diskError blames the archive only for what no node could store.
func diskError(name string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENAMETOOLONG):
		return nameTooLong(name)
	case errors.Is(err, unix.EFBIG):
		return tooManyBytes(name)
	case errors.Is(err, unix.EMLINK):
		return fault.New(fault.TooLarge,
			"entry %s has more hard links than the node's filesystem allows; pack it with tar --hard-dereference", quote(name))
	}
	return fmt.Errorf("unpacking %s: %w", quote(name), err)
}

// quote makes an entry's name fit for a status: printable, and short.
func quote(name string) string {
	const keep = 80
	if len(name) > 2*keep {
		name = name[:keep] + "..." + name[len(name)-keep:]
	}
	return fmt.Sprintf("%q", name)
}
