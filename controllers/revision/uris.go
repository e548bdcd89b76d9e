package revision

import (
	"context"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// Kubernetes' built-in view role can read ControllerRevisions, but not Secrets. So a stored record's URIs have no user
// info or query. The full URIs are in a Secret that has the same name as the record's object, and is deleted with it.

// urisKind is the value of kube.LabelKind on such a Secret.
const urisKind = "uris"

// redacted returns the form in which a location is stored.
func (l Location) redacted() Location {
	uri, _, err := source.ParseURI(l.URI, "")
	if err != nil || !source.MayHoldCredential(uri) {
		return l
	}
	// The digest leaves out the user info, because a password could be guessed from it.
	l.URI, l.Redacted = source.Redact(uri), content.KeyOf(uri.RawQuery)
	return l
}

func uriKey(item *Item) string { return string(content.KeyOf(item.Name)) }

// redacted returns the form in which a record is stored, and the data of its Secret.
func (r *Record) redacted() (*Record, map[string][]byte) {
	stored, uris := *r, map[string][]byte{}
	stored.Items = slices.Clone(r.Items)
	for i, item := range r.Items {
		stored.Items[i].Location = item.Location.redacted()
		if stored.Items[i].Location.URI != item.Location.URI {
			uris[uriKey(&item)] = []byte(item.Location.URI)
		}
	}
	return &stored, uris
}

// saveURIs creates or updates a record's Secret. It may need updating, since a password is not part of the record.
func (s *Store) saveURIs(ctx context.Context, owner *appsv1.ControllerRevision, uris map[string][]byte) error {
	if len(uris) == 0 {
		return nil
	}
	owners := ownedBy(owner)
	return retry.OnError(retry.DefaultRetry, isWriteRace, func() error {
		var secret corev1.Secret
		err := s.client.Live.Get(ctx, client.ObjectKeyFromObject(owner), &secret)
		if apierrors.IsNotFound(err) {
			return s.client.Create(ctx, &corev1.Secret{Data: uris, ObjectMeta: metav1.ObjectMeta{
				Namespace: owner.Namespace, Name: owner.Name,
				Labels: map[string]string{kube.LabelKind: urisKind}, OwnerReferences: owners,
			}})
		}
		upToDate := maps.EqualFunc(secret.Data, uris, slices.Equal) &&
			equality.Semantic.DeepEqual(secret.OwnerReferences, owners)
		if err != nil || upToDate {
			return err
		}
		secret.Data, secret.OwnerReferences = uris, owners
		return s.client.Update(ctx, &secret)
	})
}

// withURIs returns a copy of a stored record with its full URIs. A URI that the Secret lacks stays redacted.
func (r *Resolver) withURIs(ctx context.Context, record *Record) (*Record, error) {
	if !slices.ContainsFunc(record.Items, func(item Item) bool { return item.Location.Redacted != "" }) {
		return record, nil
	}
	var secret corev1.Secret
	err := r.Client.Live.Get(ctx, r.Client.Own(ObjectName(record.Owner(), record.ID)), &secret)
	if client.IgnoreNotFound(err) != nil {
		return nil, err
	}
	full := *record
	full.Items = slices.Clone(record.Items)
	for i := range full.Items {
		item := &full.Items[i]
		if uri, ok := secret.Data[uriKey(item)]; ok {
			item.Location.URI, item.Location.Redacted = string(uri), ""
		}
	}
	return &full, nil
}

// withURI returns an item with its full URI. If the record's Secret was deleted, it looks for the URI in the JobCache.
func (r *Resolver) withURI(ctx context.Context, record *Record, item *Item) (*Item, error) {
	if item.Location.Redacted == "" {
		return item, nil
	}
	alone := *record
	alone.Items = []Item{*item}
	full, err := r.withURIs(ctx, &alone)
	if err != nil {
		return nil, err
	}
	item = &full.Items[0]
	if item.Location.Redacted == "" {
		return item, nil
	}
	var jc v1alpha1.JobCache
	if err := r.Client.Live.Get(ctx, record.Owner(), &jc); client.IgnoreNotFound(err) != nil {
		return nil, err
	}
	requests, _ := Parse(&jc.Spec, r.BaseURI) // The valid items may be enough.
	for _, request := range requests {
		stored := request.location.redacted()
		if request.Name == item.Name && stored.URI == item.Location.URI && stored.Redacted == item.Location.Redacted {
			item.Location.URI, item.Location.Redacted = request.location.URI, ""
			return item, nil
		}
	}
	return nil, fault.New(fault.SecretNotFound, "the Secret with the URIs of revision %s was deleted from jobcache's "+
		"namespace, and the JobCache no longer has this URI; put it back in the JobCache, or start a new job", record.ID)
}
