package revision

import (
	"context"
	"os"

	"golang.org/x/sync/singleflight"
	"k8s.io/utils/lru"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

// maxVerifiedSecrets bounds the cache of Secrets that verifyOrigin has passed. Each takes a key of 32 bytes.
const maxVerifiedSecrets = 4096

// Access tells agents how to fetch a record's items.
type Access struct {
	resolver *Resolver
	verified *lru.Cache
	flights  singleflight.Group
}

// NewAccess returns an Access that reaches sources through resolver. It also gives resolver the cache of listings,
// which the two share.
func NewAccess(resolver *Resolver) *Access {
	resolver.listings = newListingCache(os.TempDir(), listingDiskLimit)
	resolver.proofs = &proofs{progress: lru.New(maxProofsInProgress)}
	return &Access{resolver: resolver, verified: lru.New(maxVerifiedSecrets)}
}

// Credentials returns an item's full URI, and the current contents of its Secret or its cloud identity's credentials.
func (a *Access) Credentials(ctx context.Context, record *Record, item *Item) (brokerapi.Access, error) {
	item, with, err := a.currentCredentials(ctx, record, item)
	if err != nil {
		return brokerapi.Access{}, err
	}
	c, err := a.resolver.connect(ctx, record.Namespace, item.Namespace == "", item.Location, with)
	return brokerapi.Access{URI: item.Location.URI, Secret: c.secret, Tenant: c.tenant}, err
}

// currentCredentials returns an item with its full URI, and the credentials with which it may now be fetched.
func (a *Access) currentCredentials(ctx context.Context, record *Record, item *Item) (*Item, credentials, error) {
	item, err := a.resolver.withURI(ctx, record, item)
	if err != nil {
		return nil, credentials{}, err
	}
	with, err := a.resolver.credentials(ctx, record.Namespace, item.Location)
	if err == nil && with.secret != nil && item.Namespace == "" {
		err = a.verifyOrigin(ctx, record, item, with)
	}
	if err == nil {
		err = a.recordReader(ctx, item, with)
	}
	return item, with, err
}

// ForFetch returns all that an agent needs to fetch an item: its credentials, and its listing. For a listing that is
// too long to send inline, it returns the digest.
func (a *Access) ForFetch(ctx context.Context, record *Record, item *Item) (brokerapi.Access, error) {
	access, err := a.Credentials(ctx, record, item)
	if err != nil {
		return brokerapi.Access{}, err
	}
	if item.Blob != nil {
		access.Expected = source.ExpectedOf(item.Item)
		if item.OverHTTP() && item.Blob.Digest != "" { // The URI has a digest other than sha256.
			access.Expected.Checksummed = true
		}
		access.Listing, _, err = listing.Pack([]content.Blob{*item.Blob})
	} else if access.Listing, err = a.loadListing(ctx, record, item); access.Listing == nil {
		access.ListingDigest = item.Directory.Digest
	}
	return access, err
}

// verifyOrigin checks that a Secret still leads to the server that the item was resolved on. A Secret can name the
// endpoint, so its owner could otherwise fill an entry that other namespaces share from a server of their own.
func (a *Access) verifyOrigin(ctx context.Context, record *Record, item *Item, with credentials) error {
	key := string(content.KeyOf(string(item.Origin), item.Location.URI, with.version))
	if _, ok := a.verified.Get(key); ok {
		return nil
	}
	_, err := kube.SingleFlight(ctx, &a.flights, key, func(ctx context.Context) (source.Resolution, error) {
		found, err := a.resolveAgain(ctx, record, item, with)
		found.Listing.Close()
		if err == nil {
			a.verified.Add(key, nil)
		}
		return found, err
	})
	return err
}

// resolveAgain resolves an item at its recorded version. It fails if the Secret now leads to another server.
func (a *Access) resolveAgain(
	ctx context.Context, record *Record, item *Item, with credentials,
) (source.Resolution, error) {
	item, err := a.resolver.withURI(ctx, record, item)
	if err != nil {
		return source.Resolution{}, err
	}
	c, err := a.resolver.connect(ctx, record.Namespace, item.Namespace == "", item.Location, with)
	if err != nil {
		return source.Resolution{}, err
	}
	config := a.resolver.config(c)
	config.Pinned = item.Version
	found, err := a.resolver.resolveSource(ctx, item.Location, config)
	if err == nil && content.KeyOf(found.Origin) != item.Origin {
		found.Listing.Close()
		found.Listing = nil
		err = source.Changed("the Secret %q now leads to another server", item.Location.Secret)
		if with.account != nil {
			err = source.Changed("the chart's workloadIdentity, or the item's Secret, now leads to another server")
		}
	}
	return found, source.GoneIsChanged(err)
}
