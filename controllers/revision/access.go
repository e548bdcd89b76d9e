package revision

import (
	"context"
	"encoding/json"
	"slices"

	"golang.org/x/sync/singleflight"
	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/lru"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// ListingKind is the value of kube.LabelKind on a stored listing.
	ListingKind = "listing"
	// maxStoredListing, some 8,000 files on S3, is the most that one item may cost etcd. Larger listings live in memory.
	maxStoredListing = 256 << 10
	listingMemory    = 96 << 20
	vouchedSecrets   = 4096
)

// Access tells agents how to fetch a record's items.
type Access struct {
	resolver *Resolver
	memory   *memory
	vouched  *lru.Cache
	asking   singleflight.Group
}

// storedListing is the data of a listing's ControllerRevision.
type storedListing struct {
	Format int    `json:"format"`
	Packed []byte `json:"packed"`
}

// NewAccess returns an Access that reaches sources through resolver.
func NewAccess(resolver *Resolver) *Access {
	return &Access{resolver: resolver, memory: newMemory(listingMemory), vouched: lru.New(vouchedSecrets)}
}

// Credentials returns an item's URI, and its Secret as it is now.
func (a *Access) Credentials(ctx context.Context, record *Record, item *Item) (brokerapi.Access, error) {
	secret, version, err := a.resolver.secret(ctx, record.Namespace, item.Location.Secret)
	if err == nil && secret != nil && item.Namespace == "" {
		err = a.vouch(ctx, item, secret, version)
	}
	if err != nil {
		return brokerapi.Access{}, err
	}
	return brokerapi.Access{URI: item.Location.URI, Secret: secret}, nil
}

// To returns an item's credentials, and its pinned blobs.
func (a *Access) To(ctx context.Context, record *Record, item *Item) (brokerapi.Access, error) {
	access, err := a.Credentials(ctx, record, item)
	if err != nil {
		return brokerapi.Access{}, err
	}
	if item.Blob != nil {
		access.Expected = source.ExpectedOf(item.Item)
		access.Listing, _, err = listing.Pack([]content.Blob{*item.Blob})
	} else {
		access.Listing, err = a.listing(ctx, record, item, access.Secret)
	}
	return access, err
}

// vouch makes sure that a Secret still leads to the pinned origin. A Secret can name the endpoint,
// so its owner could otherwise have a server of their own fill an entry that other namespaces share.
func (a *Access) vouch(ctx context.Context, item *Item, secret source.Secret, version string) error {
	key := string(content.KeyOf(string(item.Origin), item.Location.URI, version))
	if _, ok := a.vouched.Get(key); ok {
		return nil
	}
	_, err := kube.Await(ctx, &a.asking, key, func(ctx context.Context) (source.Resolution, error) {
		found, err := a.askAgain(ctx, item, secret)
		found.Listing.Close()
		if err == nil {
			a.vouched.Add(key, nil)
		}
		return found, err
	})
	return err
}

func (a *Access) askAgain(ctx context.Context, item *Item, secret source.Secret) (source.Resolution, error) {
	uri, _, err := source.ParseURI(item.Location.URI, "")
	if err != nil {
		return source.Resolution{}, err
	}
	found, err := a.resolver.ask(ctx, item.Location, source.Config{URI: uri, Secret: secret, Pinned: item.Version})
	if err == nil && content.KeyOf(found.Origin) != item.Origin {
		err = source.Changed("the Secret %q now leads to another server", item.Location.Secret)
	}
	return found, source.GoneIsChanged(err)
}

// remember keeps a new record's listings: the small ones beside it, to go when it goes.
func (a *Access) remember(ctx context.Context, owner *appsv1.ControllerRevision, listings map[string][]byte) error {
	for digest, packed := range listings {
		if len(packed) > maxStoredListing {
			a.memory.add(digest, packed)
			continue
		}
		data, err := json.Marshal(storedListing{Format: format, Packed: packed})
		if err != nil {
			return err
		}
		c := a.resolver.Client
		name := listingName(owner.Name, digest)
		exists := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "apps/v1", Kind: "ControllerRevision"}}
		if err := c.Live.Get(ctx, c.Own(name), exists); err == nil {
			continue
		}
		err = c.Create(ctx, &appsv1.ControllerRevision{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: c.Namespace, Name: name, Labels: map[string]string{kube.LabelKind: ListingKind},
				OwnerReferences: []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "ControllerRevision", Name: owner.Name, UID: owner.UID}},
			},
			Data: runtime.RawExtension{Raw: data},
		})
		if client.IgnoreAlreadyExists(err) != nil {
			return err
		}
	}
	return nil
}

func listingName(revisionObject, digest string) string {
	return revisionObject + "-listing-" + digest[:idLength]
}

func (a *Access) listing(ctx context.Context, record *Record, item *Item, secret source.Secret) ([]byte, error) {
	digest := item.Directory.Digest
	if packed, ok := a.memory.get(digest); ok {
		return packed, nil
	}
	c, name := a.resolver.Client, listingName(ObjectName(record.Owner(), record.ID), digest)
	var object appsv1.ControllerRevision
	if err := c.Live.Get(ctx, c.Own(name), &object); err == nil {
		return decodeListing(&object)
	} else if !apierrors.IsNotFound(err) {
		return nil, err
	}
	return kube.Await(ctx, &a.asking, name, func(ctx context.Context) ([]byte, error) {
		return a.relist(ctx, item, secret)
	})
}

func decodeListing(object *appsv1.ControllerRevision) ([]byte, error) {
	var stored storedListing
	err := decodeData(object, &stored, &stored.Format)
	return stored.Packed, err
}

// relist recovers a listing that this replica never had, or has forgotten.
func (a *Access) relist(ctx context.Context, item *Item, secret source.Secret) ([]byte, error) {
	found, err := a.askAgain(ctx, item, secret)
	if err != nil {
		return nil, err
	}
	pinned, err := listing.Collect(blobsOf(found))
	if err != nil {
		return nil, err
	}
	pinned = slices.DeleteFunc(pinned, func(blob content.Blob) bool { return blob.ModTime > item.Directory.NewestModTime })
	packed, digest, err := listing.Pack(pinned)
	if err != nil {
		return nil, err
	}
	if digest != item.Directory.Digest {
		return nil, fault.New(fault.SourceChanged, "the directory no longer holds the files that this job was pinned to; start a new job")
	}
	a.memory.add(digest, packed)
	return packed, nil
}
