package web

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/content"
)

// validators are the headers that identify a response's version: its ETag and Last-Modified.
type validators struct {
	// tag is the ETag without its quotes and weakness.
	tag  string
	weak bool
	// modified is Last-Modified in Unix seconds, or 0.
	modified int64
}

// printableTag matches an ETag that is short and printable. Any other is replaced by its hash.
var printableTag = regexp.MustCompile(`^[!#-~]{0,64}$`)

func validatorsOf(header http.Header) validators {
	var v validators
	v.tag, v.weak = strings.CutPrefix(header.Get("ETag"), "W/")
	if v.tag = strings.Trim(v.tag, `"`); !printableTag.MatchString(v.tag) {
		v.tag = string(content.KeyOf(v.tag))
	}
	if modified, err := http.ParseTime(header.Get("Last-Modified")); err == nil {
		v.modified = max(modified.Unix(), 0)
	}
	return v
}

func (v validators) strong() bool { return v.tag != "" && !v.weak }

// hasSecondResolution reports whether two writes within one second could get the same validators.
// That is so even of nginx's strong ETag, which is made of the time and the size.
func (v validators) hasSecondResolution() bool {
	return !v.strong() || strings.HasPrefix(v.tag, strconv.FormatInt(v.modified, 16)+"-")
}

// version is a Blob's Version. Revisions store it, so its form must not change.
func (v validators) version(size int64) string {
	switch {
	case v.strong():
		return `"` + v.tag + `"`
	case v.tag == "" && v.modified == 0:
		return ""
	}
	return fmt.Sprintf(`W/"%s" %d %d`, v.tag, v.modified, size)
}

func (v validators) displayVersion() string {
	if v.tag == "" && v.modified != 0 {
		return time.Unix(v.modified, 0).UTC().Format(time.RFC3339)
	}
	return v.tag
}

// match reports whether v agrees with all that blob pins. A tag's weakness does not count, as proxies add it.
func (v validators) match(blob content.Blob) bool {
	readings := []validators{
		{tag: v.tag},
		{tag: v.tag, weak: true, modified: v.modified},
		{tag: v.tag, weak: true},
		{modified: v.modified},
	}
	return blob.Version == "" || slices.ContainsFunc(readings, func(reading validators) bool {
		return reading.version(blob.Size) == blob.Version
	})
}
