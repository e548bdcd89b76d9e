package fetch

import (
	"context"
	"io"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// origin is a source for which access is asked in the background. A fetch that peers serve needs no answer.
type origin struct {
	cancel context.CancelFunc
	// The other fields are set before answered closes.
	answered chan struct{}
	listing  *listing.Listing
	source   source.Source
	err      error
}

func (f *Fetcher) reach(ctx context.Context, request brokerapi.AccessRequest, staging *store.Staging) *origin {
	o := &origin{answered: make(chan struct{})}
	ctx, o.cancel = context.WithCancel(ctx)
	go func() {
		defer close(o.answered)
		var access brokerapi.Access
		if access, o.listing, o.err = f.access(ctx, request, staging); o.err == nil {
			o.source, o.err = schemes.Open(access.URI, access.Secret, access.Expected, f.Network.For(access.Tenant))
		}
	}()
	return o
}

func (o *origin) Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	select {
	case <-o.answered:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if o.err != nil {
		return shut{o.err}.Open(ctx, blob, offset, length)
	}
	return o.source.Open(ctx, blob, offset, length)
}

func (o *origin) close() {
	o.cancel()
	if <-o.answered; o.err == nil {
		_ = o.source.Close() // It was only read.
	}
	o.listing.Close()
}

// shut is a source that is known to fail, and its error. That does not unwrap, so a download neither tries again nor drops its pieces.
type shut struct{ cause error }

func (s shut) Error() string { return s.cause.Error() }

func (s shut) Open(context.Context, content.Blob, int64, int64) (io.ReadCloser, error) { return nil, s }
