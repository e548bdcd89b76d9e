package web

import (
	"context"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// A server that takes longer than slowResponse probably builds the file for each request, so it gets fewer requests.
const slowResponse = 3 * time.Second

// probe is what one response says of the file.
type probe struct {
	validators
	size int64
	// ranged is true if the size is from a Content-Range.
	ranged bool
	// justModified is true if the file was modified in the very second of the response, or while a slow one was awaited.
	justModified bool
	slow         bool
	// reached is where redirects led.
	reached target
	// page is the error to report if the response was an unwanted web page.
	page error
}

func (f *httpSource) Resolve(ctx context.Context, _ func(string) bool) (source.Resolution, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, source.FirstByteTimeout, fault.New(fault.SourceUnavailable,
		"%s took the request, and sent nothing for %v: check the server, and any proxy before it",
		f.origin.url.Host, source.FirstByteTimeout))
	defer cancel()
	found, err := f.probe(ctx, f.origin)
	if err == nil && found.justModified && found.hasSecondResolution() && !found.slow {
		// A second write within this second would get the same validators, so pin only once it has passed.
		sleep(ctx, time.Second)
		found, err = f.probe(ctx, f.origin)
	}
	if err != nil {
		return source.Resolution{}, err
	}
	if found.page != nil && !f.expected.Checksummed {
		return source.Resolution{}, found.page
	}
	found = f.withVerifiedSize(ctx, found)
	if found.justModified && found.hasSecondResolution() {
		found.modified = 0 // The server stamps each response with the time of day.
	}
	if f.previous != nil && !f.expected.Checksummed {
		found = f.preferPrevious(ctx, found, *f.previous)
	}
	return f.pin(ctx, found)
}

// pin turns a probe into a resolution. If redirects led to the file, it also pins their target.
func (f *httpSource) pin(ctx context.Context, found probe) (source.Resolution, error) {
	link := found.reached.url
	originPath, variant := link.Path, f.credentials.selection()
	var pinned content.Key
	if found.reached.redirects > 0 && !f.expected.Checksummed && found.version(found.size) != "" {
		var err error
		if pinned, err = f.stableTarget(ctx, found.reached); err != nil {
			return source.Resolution{}, err
		}
		switch {
		case pinned == "" && found.distinguishesFiles(found.size):
			originPath = ""
		case pinned == "":
			originPath, found.validators = "", validators{} // Nothing would show that the next link is to the same file.
		case pinned == fileKey(link) && !slices.Equal(selector(link), selector(f.origin.url)):
			variant = append(variant, selector(link)...)
		}
	}
	resolution := source.Resolution{
		Origin:  f.origin.url.String() + " " + originPath,
		Version: found.displayVersion(),
		WebPage: found.page != nil,
		Blobs: []content.Blob{{
			Version: found.version(found.size), Size: found.size, ModTime: found.modified, Target: pinned,
		}},
	}
	if len(variant) > 0 && !f.expected.Checksummed && !found.isHash(found.size) {
		resolution.Origin += " " + string(content.KeyOf(variant...))
	}
	return resolution, nil
}

// probe uses GET, since a presigned URL is signed for that method alone.
func (f *httpSource) probe(ctx context.Context, to target) (probe, error) {
	firstByte := request{to: to, byteRange: "bytes=0-0"}
	found, err := f.probeWith(ctx, firstByte)
	if isOverload(err) { // A second refusal leads to a request with no range.
		sleep(ctx, overloadPause)
		if again, err := f.probeWith(ctx, firstByte); err == nil {
			return again, nil
		}
	}
	return found, err
}

func (f *httpSource) probeWith(ctx context.Context, first request) (probe, error) {
	var found probe
	err := f.withFallback(ctx, first, false, func(r request) error {
		next, err := f.probeOnce(ctx, r)
		if err != nil {
			return err
		}
		found = next
		return found.page
	})
	if found.page != nil {
		return found, nil //nolint:nilerr // The caller decides whether a web page is wanted.
	}
	return found, err
}

func (f *httpSource) probeOnce(ctx context.Context, r request) (probe, error) {
	began := time.Now()
	resp, err := f.get(ctx, r)
	if err != nil {
		return probe{}, err
	}
	defer resp.Body.Close()
	found := probe{
		validators: validatorsOf(resp.Header), size: sizeOf(resp), reached: targetOf(resp),
		ranged: resp.StatusCode == http.StatusPartialContent,
	}
	switch {
	case resp.StatusCode != http.StatusOK && !found.ranged:
		return probe{}, f.statusError(resp)
	case found.ranged && !isValidPart(resp, 0, 1):
		return probe{}, errBadRange
	case r.byteRange == "":
	case found.size == 0, found.size == 1, !found.ranged && resp.Header.Get("Content-Range") != "":
		return probe{}, errBadRange // Some servers give the size of the part as that of the whole.
	}
	undecided := false
	if f.refusesPages() && includesHead(resp) {
		found.page = f.pageError(resp)
	} else if f.refusesPages() {
		undecided = mayBePage(resp)
	}
	took := time.Since(began)
	found.slow = took > slowResponse
	now, err := http.ParseTime(resp.Header.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	age := now.Sub(time.Unix(found.modified, 0))
	found.justModified = found.modified == now.Unix() || found.slow && age.Abs() <= took+time.Second

	if found.ranged {
		_, _ = io.CopyN(io.Discard, resp.Body, 1) // That frees the connection for another request.
	}
	if undecided {
		_ = resp.Body.Close()
		if found.page, err = f.probeForPage(ctx); err != nil {
			return probe{}, err
		}
	}
	return found, nil
}

// withVerifiedSize tests a new size that came from a Content-Range, and corrects it if need be. With a wrong size,
// nodes would fail to fetch the file or would cut it short.
func (f *httpSource) withVerifiedSize(ctx context.Context, found probe) probe {
	known := f.previous != nil && f.previous.Size == found.size
	if !f.confirmSize || !found.ranged || found.size < 2 || found.slow || known {
		return found
	}
	if right, err := f.endsAt(ctx, found.size, f.needsCurlHeaders.Load()); right || isThrottling(err) {
		return found
	}
	whole, err := f.probeWith(ctx, request{to: f.origin})
	if err != nil || whole.page != nil || whole.size == found.size {
		return found
	}
	return whole
}
