package web

import (
	"context"
	"errors"
	"io"
	"net/http"
	"regexp"
	"strconv"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// Ranges and our own headers only make a download faster, and servers object to them in every possible way.
// So a failure is reported only once the request that curl would make has failed too.

// rejection is a failure that a plainer request might not meet.
type rejection struct {
	error
	// ofRange is true if the server plainly mishandled the Range header, and no other.
	ofRange bool
}

func (r *rejection) Unwrap() error { return r.error }

func isRejection(err error) bool {
	_, ok := errors.AsType[*rejection](err)
	return ok
}

var errBadRange = &rejection{ofRange: true, error: fault.New(fault.SourceUnavailable,
	"the source answered a request for the whole with a part: check the server, and any proxy before it")}

// isFailedLogin reports whether the server refused credentials. Another try could count towards a lockout.
func isFailedLogin(resp *http.Response) bool {
	return resp.StatusCode == http.StatusProxyAuthRequired ||
		resp.StatusCode == http.StatusUnauthorized && resp.Request.Header.Get("Authorization") != ""
}

// withFallback calls try with r. While try returns a rejection, it calls it again with curl's headers, with no range,
// or with both, so at most three times in all. If needsRange is set, the range is dropped last.
func (f *httpSource) withFallback(ctx context.Context, r request, needsRange bool, try func(request) error) error {
	r.curlHeaders = r.curlHeaders || f.needsCurlHeaders.Load()
	first := try(r)
	err := first
	if r.byteRange != "" && f.ranges.record(err) {
		err = &rejection{error: err, ofRange: true}
	}
	for ctx.Err() == nil {
		rejected, ok := errors.AsType[*rejection](err)
		if !ok || r.curlHeaders && r.byteRange == "" && r.ifMatch == "" {
			break
		}
		r.ifMatch = ""
		if r.curlHeaders || rejected.ofRange && r.byteRange != "" {
			r.byteRange = ""
		} else {
			r.curlHeaders = true
			if !needsRange {
				r.byteRange = ""
			}
		}
		err = try(r)
	}
	f.needsCurlHeaders.Store(r.curlHeaders && !isRejection(err))
	if isRejection(err) && fault.ReasonOf(err) == fault.AccessDenied && isOutage(first) {
		return first // The server is having an outage. That it also refuses curl's headers is not the cause.
	}
	return err
}

func isOutage(err error) bool {
	rejected, ok := errors.AsType[*rejection](err)
	return ok && !rejected.ofRange && fault.ReasonOf(err) == fault.SourceUnavailable
}

var lastOfRange = regexp.MustCompile(`-(\d+)/`)

// isValidPart reports whether a 206 response starts at offset, and its headers agree with each other or with
// the length that was asked for. Some servers label the whole file as the part.
func isValidPart(resp *http.Response, offset, length int64) bool {
	start, _, ok := source.ContentRange(resp.Header)
	if !ok || start != offset {
		return false
	}
	last, _ := strconv.ParseInt(lastOfRange.FindStringSubmatch(resp.Header.Get("Content-Range"))[1], 10, 64)
	return resp.ContentLength < 0 || resp.ContentLength == length || resp.ContentLength == last-start+1
}

// endsAt reports whether a request for all from the last byte of a file of that size brings exactly one byte.
// If so, the size is right and the server honours offsets.
func (f *httpSource) endsAt(ctx context.Context, size int64, curlHeaders bool) (bool, error) {
	last := source.Range{Size: size, Offset: size - 1, Length: -1}
	resp, err := f.get(ctx, request{to: f.origin, byteRange: last.Header(), curlHeaders: curlHeaders})
	if err != nil {
		return false, err
	}
	defer resp.Body.Close()
	if resp.StatusCode >= http.StatusMultipleChoices {
		return false, f.statusError(resp)
	}
	if resp.StatusCode != http.StatusPartialContent || !isValidPart(resp, last.Offset, 1) {
		return false, nil
	}
	rest, err := io.ReadAll(io.LimitReader(resp.Body, 2))
	return err == nil && len(rest) == 1, nil
}
