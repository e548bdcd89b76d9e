package revision

import (
	"context"
	"encoding/json"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	// Kind is the value of kube.LabelKind on a record's ControllerRevision.
	Kind = "revision"
	// ByKey is the index of those objects by their items' keys and digest keys.
	ByKey = "key"

	// annotationSecrets holds the fingerprint of the Secrets with which the record was last found.
	annotationSecrets = "jobcache.dev/secrets"
	// annotationNoWebPages marks a record whose check refused sign-in pages. An earlier release's record lacks it, and
	// may describe such a page instead of the file.
	annotationNoWebPages = "jobcache.dev/no-web-pages"
	// maxRecord keeps a record below etcd's limit on the size of an object.
	maxRecord = 1 << 20
)

// Store keeps records as ControllerRevisions in the controller's namespace, where no tenant can forge one.
type Store struct {
	client  kube.Client
	decoded *decodedCache
}

// NewStore returns a Store, and adds ByKey to the cache.
func NewStore(ctx context.Context, c kube.Client, indexer client.FieldIndexer) (*Store, error) {
	err := indexer.IndexField(ctx, &appsv1.ControllerRevision{}, ByKey, func(object client.Object) []string {
		record, err := decode(object.(*appsv1.ControllerRevision))
		if err != nil {
			return nil
		}
		var keys []string
		for _, item := range record.Items {
			keys = append(keys, string(item.Key))
			if item.DigestKey != "" {
				keys = append(keys, string(item.DigestKey))
			}
		}
		return keys
	})
	return &Store{client: c, decoded: newDecodedCache(decodedCacheBytes)}, err
}

// ObjectName is the name of the object that holds one of a JobCache's records.
func ObjectName(owner client.ObjectKey, id string) string {
	return fmt.Sprintf("revision-%s-%s", content.KeyOf(owner.Namespace, owner.Name), id)
}

// Load returns a record, which the caller must not change. If it is missing, the error satisfies apierrors.IsNotFound.
func (s *Store) Load(ctx context.Context, owner client.ObjectKey, id string) (*Record, error) {
	var object appsv1.ControllerRevision
	if err := s.client.Find(ctx, s.client.Own(ObjectName(owner, id)), &object); err != nil {
		return nil, err
	}
	return s.Read(&object)
}

// Read returns the record in an object, which the caller must not change.
func (s *Store) Read(object *appsv1.ControllerRevision) (*Record, error) {
	if record := s.decoded.get(object.Name); record != nil {
		return record, nil
	}
	record, err := decode(object)
	if err == nil {
		s.decoded.add(object.Name, record, len(object.Data.Raw))
	}
	return record, err
}

func decode(object *appsv1.ControllerRevision) (*Record, error) {
	record := &Record{ID: object.Name[max(0, len(object.Name)-idLength):]}
	return record, decodeData(object, record, &record.Format)
}

// decodeData unmarshals an object's data. found points to the Format field of into, which must be this release's.
func decodeData(object *appsv1.ControllerRevision, into any, found *int) error {
	if err := json.Unmarshal(object.Data.Raw, into); err != nil {
		return fmt.Errorf("ControllerRevision %s: %w", object.Name, err)
	}
	if *found != format {
		return fmt.Errorf("ControllerRevision %s has format %d, and this release reads %d", object.Name, *found, format)
	}
	return nil
}

// save creates the record's object if it does not exist, and otherwise marks it as used.
func (s *Store) save(ctx context.Context, record *Record, secrets string) (*appsv1.ControllerRevision, error) {
	stored, uris := record.redacted()
	data, err := stored.encode()
	if err != nil {
		return nil, err
	}
	record.ID = stored.ID
	size := len(data)
	for _, uri := range uris {
		size += len(uri)
	}
	if size > maxRecord {
		return nil, fault.New(fault.InvalidSpec, "the items' URIs, patterns and versions come to %d bytes, "+
			"and the limit is %d; split the JobCache", size, maxRecord)
	}
	key := s.client.Own(ObjectName(record.Owner(), record.ID))
	var object *appsv1.ControllerRevision
	var reader client.Reader = s.client
	err = retry.OnError(retry.DefaultRetry, isWriteRace, func() error {
		object = &appsv1.ControllerRevision{}
		err := reader.Get(ctx, key, object)
		reader = s.client.Live
		if apierrors.IsNotFound(err) {
			object.ObjectMeta = metav1.ObjectMeta{
				Namespace: key.Namespace, Name: key.Name,
				Labels:      map[string]string{kube.LabelKind: Kind},
				Annotations: map[string]string{annotationSecrets: secrets, annotationNoWebPages: "true"},
			}
			object.Data = runtime.RawExtension{Raw: data}
			return s.client.Create(ctx, object)
		}
		_, marked := object.Annotations[kube.AnnotationUnusedSince]
		upToDate := object.Annotations[annotationSecrets] == secrets && object.Annotations[annotationNoWebPages] != ""
		if err != nil || !marked && upToDate {
			return err
		}
		delete(object.Annotations, kube.AnnotationUnusedSince)
		metav1.SetMetaDataAnnotation(&object.ObjectMeta, annotationSecrets, secrets)
		metav1.SetMetaDataAnnotation(&object.ObjectMeta, annotationNoWebPages, "true")
		return s.client.Update(ctx, object)
	})
	if err != nil {
		return nil, err
	}
	return object, s.saveURIs(ctx, object, uris)
}

// isWriteRace reports whether a write failed because another writer created, changed or deleted the object first.
func isWriteRace(err error) bool {
	return kube.IsWriteRace(err) || apierrors.IsNotFound(err)
}

// ownedBy returns the owner references of an object that must be deleted together with a revision.
func ownedBy(revision *appsv1.ControllerRevision) []metav1.OwnerReference {
	return []metav1.OwnerReference{
		{APIVersion: "apps/v1", Kind: "ControllerRevision", Name: revision.Name, UID: revision.UID},
	}
}

// foundWith returns a record if it exists and was last found with exactly these Secrets, and else nil.
func (s *Store) foundWith(ctx context.Context, owner client.ObjectKey, id, secrets string) (*Record, error) {
	var object appsv1.ControllerRevision
	err := s.client.Live.Get(ctx, s.client.Own(ObjectName(owner, id)), &object)
	if err != nil || object.Annotations[annotationSecrets] != secrets {
		return nil, client.IgnoreNotFound(err)
	}
	record, err := s.Read(&object)
	if err != nil {
		return nil, err // Read may return a partly decoded record with its error.
	}
	return record, nil
}

// wasCheckedForWebPages reports whether a record exists and has annotationNoWebPages.
func (s *Store) wasCheckedForWebPages(ctx context.Context, owner client.ObjectKey, id string) bool {
	var object appsv1.ControllerRevision
	err := s.client.Find(ctx, s.client.Own(ObjectName(owner, id)), &object)
	return err == nil && object.Annotations[annotationNoWebPages] != ""
}
