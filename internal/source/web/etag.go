package web

import (
	"crypto/md5"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// minHashLength is that of 64 bits in hex. A shorter tag may be a counter, which each file has for itself.
	minHashLength = 16
	// windowsEpoch is 1970 in IIS's seconds, which start in 1601.
	windowsEpoch = 11_644_473_600
)

// distinguishesFiles is false if two files of one size and modification time would get the same ETag.
func (v validators) distinguishesFiles(size int64) bool {
	return v.tag != "" && !v.madeOfTimeAndSize(size)
}

// isHash reports whether the ETag stands for the bytes, wherever they are.
func (v validators) isHash(size int64) bool {
	return len(v.tag) >= minHashLength && v.distinguishesFiles(size)
}

// madeOfTimeAndSize reports whether the ETag is derived from the file's time and size alone. It recognizes those of
// nginx, Apache, Tomcat, Express, Werkzeug, IIS, Caddy and Starlette.
func (v validators) madeOfTimeAndSize(size int64) bool {
	isSeparator := func(r rune) bool { return strings.ContainsRune("-_:.,;/ ", r) }
	fields := strings.FieldsFunc(strings.TrimSuffix(v.tag, "-gzip"), isSeparator)
	hasField := func(number int64) bool {
		return slices.ContainsFunc(fields, func(field string) bool {
			field = strings.ToLower(strings.TrimLeft(field, "0"))
			return field == strconv.FormatInt(number, 10) || field == strconv.FormatInt(number, 16)
		})
	}
	onlyNumbers := !slices.ContainsFunc(fields, func(field string) bool {
		_, hexErr := strconv.ParseUint(field, 16, 64)
		_, decimalErr := strconv.ParseUint(field, 10, 64)
		return hexErr != nil && decimalErr != nil
	})
	if len(fields) > 1 && onlyNumbers && (size <= 0 || hasField(size)) {
		return true
	}
	if v.modified == 0 {
		return false
	}
	at := time.Unix(v.modified, 0)
	times := []int64{at.Unix(), at.UnixMilli(), at.UnixMicro(), at.UnixNano(), (at.Unix() + windowsEpoch) * 1e7}
	return slices.ContainsFunc(times, func(time int64) bool {
		return hasField(time) || v.tag == strconv.FormatInt(time, 36)+strconv.FormatInt(size, 36)
	}) || v.tag == fmt.Sprintf("%x", md5.Sum(fmt.Appendf(nil, "%d.0-%d", v.modified, size)))
}
