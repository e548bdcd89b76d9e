package unpack

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"
)

// These are the records of a zip, from PKWARE's APPNOTE, with the sizes of their fixed parts.
const (
	zipLocalMagic, zipLocalSize         = "PK\x03\x04", 30
	zipCentralMagic, zipCentralSize     = "PK\x01\x02", 46
	zipEndMagic, zipEndSize             = "PK\x05\x06", 22
	zip64EndMagic, zip64EndSize         = "PK\x06\x06", 56
	zip64LocatorMagic, zip64LocatorSize = "PK\x06\x07", 20
)

var le = binary.LittleEndian

// zipDirectory is a zip's central directory. It is read as a stream, since archive/zip
// would hold all of it in memory: hundreds of MiB for the most entries allowed.
type zipDirectory struct {
	archive     io.ReaderAt
	start, size int64
	// prefix is the length of a launcher that the zip's own offsets do not count.
	prefix int64
	count  uint64
}

var errZipTruncated = badArchive("the zip is truncated: it has no directory at its end; upload the archive again")

func zipDamaged(cause string) error {
	return damaged("the zip", errors.New(cause))
}

func readAt(archive io.ReaderAt, offset, length int64) ([]byte, error) {
	data := make([]byte, length)
	if _, err := io.ReadFull(io.NewSectionReader(archive, offset, length), data); err != nil {
		return nil, damaged("the zip", err)
	}
	return data, nil
}

func findZipDirectory(archive io.ReaderAt, size int64) (*zipDirectory, error) {
	head, err := readAt(archive, 0, min(size, tarBlockSize))
	if err != nil {
		return nil, err
	}
	tailStart := max(0, size-zipEndSize-math.MaxUint16-zip64LocatorSize)
	tail, err := readAt(archive, tailStart, size-tailStart)
	if err != nil {
		return nil, err
	}
	at := findZipEnd(tail)
	if at < 0 {
		return nil, unrecognized(head)
	}
	record, end := tail[at:], tailStart+int64(at)
	volume, count := uint32(le.Uint16(record[4:])), uint64(le.Uint16(record[10:]))
	length, offset := uint64(le.Uint32(record[12:])), uint64(le.Uint32(record[16:]))
	if at >= zip64LocatorSize && hasMagic(tail[at-zip64LocatorSize:], zip64LocatorMagic) {
		// The locator's own pointer is wrong behind a launcher, but the record comes right before it.
		end -= zip64LocatorSize + zip64EndSize
		record64, err := readAt(archive, max(end, 0), zip64EndSize)
		if err != nil {
			return nil, err
		}
		if end < 0 || !hasMagic(record64, zip64EndMagic) {
			return nil, zipDamaged("its zip64 record is missing")
		}
		volume, count = le.Uint32(record64[16:]), le.Uint64(record64[32:])
		length, offset = le.Uint64(record64[40:]), le.Uint64(record64[48:])
	}
	switch {
	case volume != 0:
		return nil, badArchive("the file is one part of a split zip; join the parts with zip -s 0")
	case count > uint64(maxEntries):
		return nil, tooManyEntries()
	case length > uint64(end) || offset > uint64(end)-length:
		return nil, zipDamaged("bytes are missing before its directory")
	}
	dir := &zipDirectory{archive: archive, start: end - int64(length), size: int64(length), count: count}
	dir.prefix = dir.start - int64(offset)

	// A jar that is cut short can end in a whole jar that it stores, which must not pass for the outer one.
	after := record[zipEndSize+int(le.Uint16(record[20:])):]
	if dir.prefix > 0 && (hasMagic(head, zipLocalMagic) || hasMagic(after, "PK")) {
		return nil, errZipTruncated
	}
	return dir, nil
}

// findZipEnd returns where the last whole end record starts, or -1.
func findZipEnd(tail []byte) int {
	for at := len(tail); ; {
		if at = bytes.LastIndex(tail[:at], []byte(zipEndMagic)); at < 0 {
			return -1
		}
		if record := tail[at:]; len(record) >= zipEndSize && len(record) >= zipEndSize+int(le.Uint16(record[20:])) {
			return at
		}
	}
}

// each visits the entries in order.
func (d *zipDirectory) each(visit func(zipEntry) error) error {
	records := bufio.NewReaderSize(io.NewSectionReader(d.archive, d.start, d.size), zipCentralSize+3*math.MaxUint16)
	var count uint64
	for left := d.size; left > 0; {
		record, err := records.Peek(zipCentralSize)
		if !hasMagic(record, zipCentralMagic) {
			break // A signature may follow the entries, and the count tells that from damage.
		}
		if err == nil {
			name, extra, comment := le.Uint16(record[28:]), le.Uint16(record[30:]), le.Uint16(record[32:])
			record, err = records.Peek(zipCentralSize + int(name) + int(extra) + int(comment))
		}
		if err != nil {
			return damaged("the zip's directory", err)
		}
		if count++; count > uint64(maxEntries) {
			return tooManyEntries()
		}
		e, err := parseZipEntry(record)
		if err == nil && !e.isVolumeLabel {
			e.offset += d.prefix
			err = visit(e)
		}
		if err != nil {
			return err
		}
		n, _ := records.Discard(len(record))
		left -= int64(n)
	}
	// Packers that know no zip64 let the count wrap around.
	if count < d.count || uint16(count) != uint16(d.count) {
		return zipDamaged("its directory does not hold the stated number of entries")
	}
	return nil
}
