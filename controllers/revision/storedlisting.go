package revision

import (
	"context"
	"encoding/json"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/controllers/kube"
)

// ListingKind is the value of kube.LabelKind on a stored listing. To limit what an item costs etcd, a listing is stored
// only if it packs into spill.MemoryLimit, which is about 8,000 files on S3.
const ListingKind = "listing"

// storedListing is the data of a listing's ControllerRevision.
type storedListing struct {
	Format int    `json:"format"`
	Packed []byte `json:"packed"`
}

// storeListings stores a record's small listings as objects that the record owns. Large ones are nil, and are skipped.
func (a *Access) storeListings(ctx context.Context, owner *appsv1.ControllerRevision, listings map[string][]byte) error {
	for digest, packed := range listings {
		if packed == nil {
			continue
		}
		data, err := json.Marshal(storedListing{Format: format, Packed: packed})
		if err != nil {
			return err
		}
		c := a.resolver.Client
		name := listingName(owner.Name, digest)
		exists := &metav1.PartialObjectMetadata{
			TypeMeta: metav1.TypeMeta{APIVersion: "apps/v1", Kind: "ControllerRevision"},
		}
		if err := c.Live.Get(ctx, c.Own(name), exists); err == nil {
			continue
		}
		err = c.Create(ctx, &appsv1.ControllerRevision{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: c.Namespace, Name: name, Labels: map[string]string{kube.LabelKind: ListingKind},
				OwnerReferences: ownedBy(owner),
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

// loadListing returns an item's packed listing, or nil if the API server does not have it.
func (a *Access) loadListing(ctx context.Context, record *Record, item *Item) ([]byte, error) {
	c := a.resolver.Client
	name := listingName(ObjectName(record.Owner(), record.ID), item.Directory.Digest)
	var object appsv1.ControllerRevision
	if err := c.Live.Get(ctx, c.Own(name), &object); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return decodeListing(&object)
}

func decodeListing(object *appsv1.ControllerRevision) ([]byte, error) {
	var stored storedListing
	err := decodeData(object, &stored, &stored.Format)
	return stored.Packed, err
}
