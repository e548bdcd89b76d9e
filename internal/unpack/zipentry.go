package unpack

import (
	"hash/crc32"
	"math"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/transform"
)

// The systems that a zip entry can say it was made on.
const (
	hostFAT   = 0
	hostUnix  = 3
	hostHPFS  = 6
	hostMacOS = 19
)

// The extra fields that matter here.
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
	name                     string
	kind                     uint32 // S_IFREG, S_IFDIR or S_IFLNK
	mtime                    time.Time
	encrypted                bool
	method                   uint16
	crc                      uint32
	size, packedSize, offset int64
}

func parseZipEntry(record []byte) (zipEntry, error) {
	host, flags := record[5], le.Uint16(record[8:])
	name := record[zipCentralSize:][:le.Uint16(record[28:])]
	extra := record[zipCentralSize+len(name):][:le.Uint16(record[30:])]
	entry := zipEntry{
		name:      zipName(name, extra, host, flags),
		kind:      unix.S_IFREG,
		mtime:     zipMtime(le.Uint16(record[14:]), le.Uint16(record[12:]), extra),
		encrypted: flags&flagEncrypted != 0,
		method:    le.Uint16(record[10:]),
		crc:       le.Uint32(record[16:]),
	}
	wide := extraField(extra, extraZip64)
	for _, field := range []struct {
		value *int64
		at    int
	}{{&entry.size, 24}, {&entry.packedSize, 20}, {&entry.offset, 42}} {
		value := uint64(le.Uint32(record[field.at:]))
		if value == math.MaxUint32 && len(wide) >= 8 {
			value, wide = le.Uint64(wide), wide[8:]
		}
		if value > maxBytes {
			return entry, tooManyBytes(entry.name)
		}
		*field.value = int64(value)
	}
	hasMode := host == hostUnix || host == hostMacOS
	switch kind := le.Uint32(record[38:]) >> 16 & unix.S_IFMT; {
	case strings.HasSuffix(entry.name, "/"), hasMode && kind == unix.S_IFDIR && entry.size == 0:
		entry.kind = unix.S_IFDIR
	case hasMode && kind == unix.S_IFLNK && entry.size > 0:
		entry.kind = unix.S_IFLNK
	}
	return entry, nil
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

func zipName(raw, extra []byte, host byte, flags uint16) string {
	name := string(raw)
	if flags&flagUTF8 == 0 {
		unicode := extraField(extra, extraUnicodePath)
		if len(unicode) > 5 && unicode[0] == 1 && le.Uint32(unicode[1:]) == crc32.ChecksumIEEE(raw) {
			name = string(unicode[5:])
		} else if !utf8.Valid(raw) && (host == hostFAT || host == hostHPFS) {
			name = fromDOS(name)
		}
	}
	if host == hostFAT && !strings.Contains(name, "/") {
		name = strings.ReplaceAll(name, `\`, "/")
	}
	return name
}

// fromDOS recodes a name from code page 850 to Latin-1, as unzip does. Where unzip
// would put a look-alike, which can make two names one, the name keeps its bytes.
func fromDOS(name string) string {
	latin1, _, err := transform.String(transform.Chain(charmap.CodePage850.NewDecoder(), charmap.ISO8859_1.NewEncoder()), name)
	if err != nil {
		return name
	}
	return latin1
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
