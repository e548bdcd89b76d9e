package broker

import (
	"context"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
)

func (b *Broker) listing(ctx context.Context, node string, request brokerapi.AccessRequest) (*listing.Listing, error) {
	record, item, err := b.requestedItem(ctx, node, request)
	if err != nil {
		return nil, err
	}
	if item.Directory == nil {
		return nil, fault.New(fault.InvalidSpec, "item %q is not a directory, so it has no listing", item.Name)
	}
	return b.Access.Listing(ctx, record, item)
}

// sendListing streams a listing, and closes it.
func sendListing(w http.ResponseWriter, files *listing.Listing) {
	defer files.Close()
	// An agent that stops reading must not keep the file open for ever. This server's connections all support
	// deadlines, so the call cannot fail.
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(brokerapi.ListingTimeout))
	w.Header().Set("Content-Type", "application/zstd")
	w.Header().Set("Content-Length", strconv.FormatInt(files.Reader().Size(), 10))
	_, _ = io.Copy(w, files.Reader()) // The caller notices a short response and asks again.
}
