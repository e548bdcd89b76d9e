// Package fetch gets a missing entry from other nodes or from its source, with the access that the broker gives for a claim.
package fetch

import (
	"context"
	"io"
	"os"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/agent/metrics"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// Broker hands out access.
type Broker interface {
	Access(context.Context, brokerapi.AccessRequest) (brokerapi.Access, error)
	Listing(context.Context, brokerapi.AccessRequest) (io.ReadCloser, error)
}

// Fetcher fills entries.
type Fetcher struct {
	Broker  Broker
	Network *source.Network
	Metrics *metrics.Metrics
	// Peers is nil if they are turned off.
	Peers *peer.Node
}

// For returns the function that fills a claim's entries.
func (f *Fetcher) For(claim brokerapi.Claim) store.FillFunc {
	return func(ctx context.Context, entry content.Entry, staging *store.Staging) (store.Result, error) {
		request := brokerapi.AccessRequest{Claim: claim, Key: entry.Key, Streams: true}
		if entry.OnDemand { // Its data is its listing. Pages come as they are read, and from the source.
			return store.Result{}, f.fetchListing(ctx, request, staging)
		}
		fetch, started := f.fetchAlone, time.Now()
		if f.Peers != nil {
			fetch = f.fetchShared
		}
		result, err := fetch(ctx, request, entry, staging)
		if ctx.Err() == nil {
			f.Metrics.Fetched(time.Since(started), err)
			log.FromContext(ctx).Info("Fetch ended", "key", entry.Key, "uri", entry.URI, "took", time.Since(started).String(), "error", err)
		}
		return result, err
	}
}

func (f *Fetcher) fetchListing(ctx context.Context, request brokerapi.AccessRequest, staging *store.Staging) error {
	_, files, err := f.access(ctx, request, staging)
	if err != nil {
		return err
	}
	defer files.Close()
	if err := staging.ReserveListing(files.Reader().Size()); err != nil {
		return err
	}
	data, err := os.OpenFile(staging.DataPath(), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	return files.Save(data)
}

func (f *Fetcher) fetchAlone(ctx context.Context, request brokerapi.AccessRequest, entry content.Entry, staging *store.Staging) (store.Result, error) {
	access, files, err := f.access(ctx, request, staging)
	if err != nil {
		return store.Result{}, err
	}
	defer files.Close()
	origin, err := schemes.Open(access.URI, access.Secret, access.Expected, f.Network.For(access.Tenant))
	if err != nil {
		return store.Result{}, err
	}
	defer origin.Close()
	summary, err := fill.Run(ctx, counted{staging, f.Metrics}, entry, files.Blobs(), origin, fill.Sharing{})
	return store.Result{Size: summary.Size, Digest: summary.Digest}, err
}

// counted adds a fill's progress to the metrics.
type counted struct {
	*store.Staging
	metrics *metrics.Metrics
}

func (c counted) Fetched(bytes int64) {
	c.Staging.Fetched(bytes)
	c.metrics.Received(bytes)
}
