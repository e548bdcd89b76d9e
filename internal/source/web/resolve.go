package web

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const probeTimeout = 12 * time.Second

// probe is what one response says of the file.
type probe struct {
	validators
	size int64
	// fresh is true if the file was modified in the very second of the response.
	fresh bool
	// reached is where redirects led.
	reached target
	// page is the refusal of a response that was an unwanted web page.
	page error
	// undecided is true if it may be one, but too little came to tell.
	undecided bool
}

func (f *file) Resolve(ctx context.Context, _ func(string) bool) (source.Resolution, error) {
	found, err := f.probe(ctx, f.origin)
	if err == nil && found.fresh && found.countsSeconds() {
		// A second write within this second would get the same label, so pin only once it has passed.
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
		}
		found, err = f.probe(ctx, f.origin)
	}
	if err != nil {
		return source.Resolution{}, err
	}
	if found.fresh && found.countsSeconds() {
		found.modified = 0 // The server stamps each response with the time of day.
	}
	if found.page == nil && f.previous != nil && !f.expected.Checksummed {
		found = f.preferPrevious(ctx, found, *f.previous)
	}
	if found.undecided {
		ctx, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		if found.page, err = f.askIfPage(ctx, f.origin); err != nil {
			return source.Resolution{}, err
		}
	}
	if found.page != nil && !f.expected.Checksummed {
		return source.Resolution{}, found.page
	}
	// Two targets of a "latest" link can have one size and time, and so one label.
	origin := f.origin.url.String() + " " + found.reached.url.Path
	return source.Resolution{
		Origin:  origin,
		Version: found.shown(),
		Private: f.private,
		WebPage: found.page != nil,
		Blobs:   []content.Blob{{Version: found.version(found.size), Size: found.size, ModTime: found.modified}},
	}, nil
}

// probe uses GET, since a presigned URL is signed for that method alone.
func (f *file) probe(ctx context.Context, to target) (probe, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	resp, err := f.get(ctx, to, "bytes=0-0", "")
	if err != nil {
		return probe{}, err
	}
	defer resp.Body.Close()
	_, total, ranged := source.ContentRange(resp.Header)
	switch {
	case resp.StatusCode == http.StatusPartialContent && ranged:
		found := f.probeOf(resp, total)
		_, _ = io.CopyN(io.Discard, resp.Body, 1) // That frees the connection for another request.
		return found, nil
	case resp.StatusCode == http.StatusOK && resp.Header.Get("Content-Range") == "":
		return f.probeOf(resp, resp.ContentLength), nil
	case resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusPartialContent && resp.StatusCode != http.StatusRequestedRangeNotSatisfiable:
		return probe{}, f.refusal(resp)
	}

	// An empty file has no byte 0.
	whole, err := f.get(ctx, to, "", "")
	if err != nil {
		return probe{}, err
	}
	defer whole.Body.Close()
	if whole.StatusCode != http.StatusOK {
		return probe{}, f.refusal(whole)
	}
	return f.probeOf(whole, whole.ContentLength), nil
}

func (f *file) probeOf(resp *http.Response, size int64) probe {
	found := probe{validators: validatorsOf(resp.Header), size: size, reached: targetOf(resp)}
	if f.refusesPages() && holdsHead(resp) {
		found.page = f.refusePage(resp)
	} else if f.refusesPages() {
		found.undecided = mayBePage(resp)
	}
	now, err := http.ParseTime(resp.Header.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	found.fresh = found.modified == now.Unix()
	return found
}

func (f *file) refusal(resp *http.Response) error {
	err := source.StatusFault(resp)
	if err.Reason == fault.AccessDenied && f.unusedSecret {
		return fmt.Errorf("%w; the Secret has none of the keys token, username and password", err)
	}
	return err
}
