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

// vouchedSecrets are each a key of 32 bytes.
const vouchedSecrets = 4096

// Access tells agents how to fetch a record's items.
type Access struct {
	resolver *Resolver
	vouched  *lru.Cache
	asking   singleflight.Group
}

// NewAccess returns an Access that reaches sources through resolver. The two share the listings in the temporary directory.
func NewAccess(resolver *Resolver) *Access {
	resolver.listings = newListingCache(os.TempDir(), listingDisk)
	resolver.proofs = &proofs{progress: lru.New(rememberedProofs)}
	return &Access{resolver: resolver, vouched: lru.New(vouchedSecrets)}
}

// Credentials returns an item's URI, and its Secret as it is now.
func (a *Access) Credentials(ctx context.Context, record *Record, item *Item) (brokerapi.Access, error) {
	item, err := a.resolver.withURI(ctx, record, item)
	if err != nil {
		return brokerapi.Access{}, err
	}
	secret, version, err := a.resolver.secret(ctx, record.Namespace, item.Location.Secret)
	if err == nil && secret != nil && item.Namespace == "" {
		err = a.vouch(ctx, record, item, secret, version)
	}
	if err == nil {
		err = a.noteReader(ctx, item, secret)
	}
	if err != nil {
		return brokerapi.Access{}, err
	}
	tenant := a.resolver.tenant(record.Namespace, item.Namespace == "")
	return brokerapi.Access{URI: item.Location.URI, Secret: secret, Tenant: tenant}, nil
}

// To returns an item's credentials, and its pinned blobs or the digest of a long listing.
func (a *Access) To(ctx context.Context, record *Record, item *Item) (brokerapi.Access, error) {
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
	} else if access.Listing, err = a.stored(ctx, record, item); access.Listing == nil {
		access.ListingDigest = item.Directory.Digest
	}
	return access, err
}

// vouch makes sure that a Secret still leads to the pinned origin. A Secret can name the endpoint,
// so its owner could otherwise have a server of their own fill an entry that other namespaces share.
func (a *Access) vouch(ctx context.Context, record *Record, item *Item, secret source.Secret, version string) error {
	key := string(content.KeyOf(string(item.Origin), item.Location.URI, version))
	if _, ok := a.vouched.Get(key); ok {
		return nil
	}
	_, err := kube.Await(ctx, &a.asking, key, func(ctx context.Context) (source.Resolution, error) {
		found, err := a.askAgain(ctx, record, item, secret)
		found.Listing.Close()
		if err == nil {
			a.vouched.Add(key, nil)
		}
		return found, err
	})
	return err
}

func (a *Access) askAgain(ctx context.Context, record *Record, item *Item, secret source.Secret) (source.Resolution, error) {
	item, err := a.resolver.withURI(ctx, record, item)
	if err != nil {
		return source.Resolution{}, err
	}
	uri, _, err := source.ParseURI(item.Location.URI, "")
	if err != nil {
		return source.Resolution{}, err
	}
	found, err := a.resolver.ask(ctx, item.Location, source.Config{
		URI: uri, Secret: secret, Pinned: item.Version, Network: a.resolver.network(record.Namespace, item.Namespace == ""),
	})
	if err == nil && content.KeyOf(found.Origin) != item.Origin {
		found.Listing.Close()
		found.Listing, err = nil, source.Changed("the Secret %q now leads to another server", item.Location.Secret)
	}
	return found, source.GoneIsChanged(err)
}
