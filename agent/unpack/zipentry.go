package unpack

import (
	"math"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// These are the systems that a zip entry can say it was made on.
const (
	hostFAT   = 0
	hostUnix  = 3
	hostMacOS = 19
)

// These are the extra fields that matter here.
const (
	extraZip64       = 0x0001
	extraNTFS        = 0x000a
	extraTimestamp   = 0x5455
	extraOldUnix     = 0x5855
	extraUnicodePath = 0x7075
)

const (
	flagEncrypted = 1 << 0
	flagUTF8      = 1 << 11
)

// zipEntry is one record of the central directory.
type zipEntry struct {
	entry
	isUTF8, encrypted, isVolumeLabel bool
	method                           uint16
	crc                              uint32
	compressedSize, offset           int64
}

func parseZipEntry(record []byte) (zipEntry, error) {
	const dosVolumeLabel = 1 << 3
	host, flags, attributes := record[5], le.Uint16(record[8:]), le.Uint32(record[38:])
	name := string(record[zipCentralSize:][:le.Uint16(record[28:])])
	extra := record[zipCentralSize+len(name):][:le.Uint16(record[30:])]
	e := zipEntry{
		isUTF8:        flags&flagUTF8 != 0,
		encrypted:     flags&flagEncrypted != 0,
		isVolumeLabel: host == hostFAT && attributes&dosVolumeLabel != 0,
		method:        le.Uint16(record[10:]),
		crc:           le.Uint32(record[16:]),
	}
	e.mtime = zipMtime(le.Uint16(record[14:]), le.Uint16(record[12:]), extra)
	e.name = zipName(name, extraField(extra, extraUnicodePath), e.isUTF8, host == hostFAT)
	if e.name != name {
		e.rawName = name
	}
	wide := extraField(extra, extraZip64)
	for _, field := range []struct {
		value *int64
		at    int
	}{{&e.size, 24}, {&e.compressedSize, 20}, {&e.offset, 42}} {
		value := uint64(le.Uint32(record[field.at:]))
		if value == math.MaxUint32 && len(wide) >= 8 {
			value, wide = le.Uint64(wide), wide[8:]
		}
		if value > maxBytes {
			return e, tooManyBytes(e.name)
		}
		*field.value = int64(value)
	}
	hasMode := host == hostUnix || host == hostMacOS
	// A file whose name ends in half a double-byte character must not be taken for a directory, and so lost.
	endsInSlash := strings.HasSuffix(name, "/") || strings.HasSuffix(e.name, "/") && e.size == 0
	switch kind := attributes >> 16 & unix.S_IFMT; {
	case endsInSlash, hasMode && kind == unix.S_IFDIR && e.size == 0:
		e.kind = kindDir
	case hasMode && kind == unix.S_IFLNK && e.size > 0:
		e.kind = kindSymlink
	}
	return e, nil
}

// extraField returns the body of the field with that id, or nil.
func extraField(extra []byte, id uint16) []byte {
	for len(extra) >= 4 {
		end := 4 + int(le.Uint16(extra[2:]))
		if end > len(extra) {
			break
		}
		if le.Uint16(extra) == id {
			return extra[4:end]
		}
		extra = extra[end:]
	}
	return nil
}

func zipMtime(date, clock uint16, extra []byte) time.Time {
	if field := extraField(extra, extraTimestamp); len(field) >= 5 && field[0]&1 != 0 {
		return time.Unix(int64(le.Uint32(field[1:])), 0)
	}
	if field := extraField(extra, extraOldUnix); len(field) >= 8 {
		return time.Unix(int64(le.Uint32(field[4:])), 0)
	}
	if field := extraField(extra, extraNTFS); len(field) >= 16 && le.Uint16(field[4:]) == 1 && le.Uint64(field[8:]) != 0 {
		const ticksPerSecond, secondsFrom1601To1970 = 10_000_000, 11_644_473_600
		ticks := le.Uint64(field[8:])
		return time.Unix(int64(ticks/ticksPerSecond)-secondsFrom1601To1970, int64(ticks%ticksPerSecond)*100)
	}
	// An MS-DOS time has no zone. UTC makes every node agree.
	return time.Date(1980+int(date>>9), time.Month(max(date>>5&15, 1)), int(max(date&31, 1)),
		int(clock>>11), int(clock>>5&63), int(clock&31)*2, 0, time.UTC)
}
