package source

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

func TestRangeHeader(t *testing.T) {
	for r, want := range map[Range]string{
		{10, 0, -1}: "", {10, 0, 10}: "", {0, 0, 0}: "", {10, 0, 1}: "bytes=0-0", {10, 3, 4}: "bytes=3-6", {content.UnknownSize, 3, -1}: "bytes=3-",
	} {
		assert.Equal(t, want, r.Header(), r)
	}
}

func TestRangeBody(t *testing.T) {
	const whole, noRanges = "0123456789", "no ranges"
	middle, all := Range{10, 3, 4}, Range{10, 0, -1}
	for name, c := range map[string]struct {
		asked        Range
		status       int
		contentRange string
		body, want   string
	}{
		"as asked":               {middle, 206, "bytes 3-6/10", "3456", "3456"},
		"with no total":          {middle, 206, "Bytes=3-6/*", "3456", "3456"},
		"more than asked":        {middle, 206, "bytes 3-9/10", "3456789", "3456"},
		"less than asked":        {middle, 206, "bytes 3-4/10", "34", "SourceUnavailable"},
		"another offset":         {middle, 206, "bytes 2-5/10", "2345", noRanges},
		"no Content-Range":       {middle, 206, "", "3456", noRanges},
		"the whole":              {middle, 200, "", whole, noRanges},
		"a part labelled 200":    {Range{10, 0, 4}, 200, "bytes 0-3/10", "0123", noRanges},
		"the whole for a prefix": {Range{10, 0, 4}, 200, "", whole, "0123"},
		"another total":          {middle, 206, "bytes 3-6/11", "3456", "SourceChanged"},
		"a rest with no end":     {Range{content.UnknownSize, 3, -1}, 206, "bytes 3-6/*", "3456", noRanges},
		"all":                    {all, 200, "", whole, whole},
		"all, of unknown size":   {Range{content.UnknownSize, 0, -1}, 200, "", whole, whole},
		"all, cut short":         {all, 200, "", "012", "SourceUnavailable"},
		"all, and then more":     {all, 200, "", whole + "!", "SourceChanged"},
		"gone":                   {all, 404, "", "", "SourceChanged"},
		"shrunk":                 {middle, 416, "bytes */2", "", "SourceChanged"},
	} {
		t.Run(name, func(t *testing.T) {
			body, err := c.asked.Body(&http.Response{
				StatusCode: c.status, Header: http.Header{"Content-Range": {c.contentRange}},
				ContentLength: -1, Body: io.NopCloser(strings.NewReader(c.body)),
			})
			if c.want == noRanges {
				require.ErrorIs(t, err, ErrNoRanges)
				return
			}
			var got []byte
			if err == nil {
				got, err = io.ReadAll(body)
			}
			if err != nil {
				got = []byte(fault.ReasonOf(err))
			}
			assert.Equal(t, c.want, string(got))
		})
	}
}

func TestStatusFault(t *testing.T) {
	for status, want := range map[int]fault.Reason{
		400: fault.InvalidSpec, 401: fault.AccessDenied, 403: fault.AccessDenied, 404: fault.NotFound, 410: fault.NotFound,
		408: fault.SourceUnavailable, 412: fault.SourceChanged, 429: fault.SourceUnavailable, 503: fault.SourceUnavailable,
	} {
		requireFault(t, StatusFault(&http.Response{StatusCode: status, Status: "bad signature hush"}), want, http.StatusText(status))
	}
	for value, want := range map[string]time.Duration{
		"7": 7 * time.Second, "Sun, 06 Nov 1994 08:01:00 GMT": time.Minute, "Sun, 06 Nov 1994 07:00:00 GMT": 0, "-1": 0, "soon": 0,
	} {
		header := http.Header{"Retry-After": {value}, "Date": {"Sun, 06 Nov 1994 08:00:00 GMT"}}
		assert.Equal(t, want, StatusFault(&http.Response{StatusCode: http.StatusTooManyRequests, Header: header}).RetryAfter, value)
	}
}
