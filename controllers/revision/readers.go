package revision

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/content"
)

const (
	// ReadersKind is the value of kube.LabelKind on the Secret that holds a directory's readers.
	ReadersKind = "readers"
	readersKey  = "readers.json"
	// maxProofs and maxUnproved limit the size of that Secret.
	maxProofs   = 512
	maxUnproved = 64
)

// readers records which credentials a namespace has used for any version of a directory. It is stored in a Secret,
// because a weak password could be guessed from its digests. Losing it is safe: the proofs are then made again.
type readers struct {
	Format int `json:"format"`
	// SoleCredential is the only credential that has fetched any of the cached files. It is empty if others may have.
	SoleCredential content.Key `json:"sole,omitempty"`
	// Unproved has the credentialsName of the Secrets and identities whose proof was deferred, because they held the sole credential.
	Unproved []string `json:"unproved,omitempty"`
	// Proofs has a proofKey for each credential that has read all files of a listing, the newest last.
	Proofs []content.Key `json:"proofs,omitempty"`
}

func proofKey(credential content.Key, item *Item) content.Key {
	return content.KeyOf(string(credential), ReadersName(item), item.Directory.Digest)
}

// usedBy records that a credential may fetch files from now on.
func (r *readers) usedBy(credential content.Key) {
	if r.SoleCredential != credential {
		r.SoleCredential = ""
	}
}

// pagesKey returns the key of an on-demand entry for the named Secret. Pods whose proof was deferred may read only
// pages that their own Secret fetched, since another Secret may have more rights, now or later. So they get an entry of
// their own.
func (r *readers) pagesKey(key content.Key, secret string) content.Key {
	switch place := slices.Index(r.Unproved, secret); {
	case place == 0 || len(r.Unproved) == 0:
		return key
	case place > 0:
		return content.KeyOf(string(key), "unproved", secret)
	}
	return content.KeyOf(string(key), "proved")
}

// ReadersName is the name of the Secret with an item's readers. It is empty unless the item is a private directory.
func ReadersName(item *Item) string {
	if item.Directory == nil || item.Namespace == "" {
		return ""
	}
	return "readers-" + string(content.KeyOf(item.Namespace, string(item.Origin), strconv.FormatBool(item.OnDemand)))
}

// loadReaders returns nil if there is no record. It fills object, unless that is not found.
func loadReaders(ctx context.Context, c kube.Client, item *Item, object *corev1.Secret) (*readers, error) {
	if err := c.Live.Get(ctx, c.Own(ReadersName(item)), object); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	var found readers
	if json.Unmarshal(object.Data[readersKey], &found) != nil || found.Format != format {
		return &readers{Format: format}, nil //nolint:nilerr // Then nothing is proved, and no credential is the sole one.
	}
	return &found, nil
}

var readersBackoff = wait.Backoff{Steps: 10, Duration: 10 * time.Millisecond, Factor: 1.5, Jitter: 1}

// updateReaders applies change to a directory's readers, and stores what it changed.
// If there is no record yet, it creates one with credential as the first reader.
func updateReaders(
	ctx context.Context, c kube.Client, item *Item, credential content.Key, change func(*readers),
) (found *readers, err error) {
	err = retry.OnError(readersBackoff, isWriteRace, func() (err error) {
		var object corev1.Secret
		found, err = loadReaders(ctx, c, item, &object)
		if err == nil && found == nil {
			found, err = firstReaders(ctx, c, item, credential)
		}
		if err != nil {
			return err
		}
		before, _ := json.Marshal(found) // It holds only strings.
		change(found)
		after, _ := json.Marshal(found)
		if string(before) == string(after) {
			return nil
		}
		object.Data = map[string][]byte{readersKey: after}
		if object.Name != "" {
			return c.Update(ctx, &object)
		}
		object.Namespace, object.Name = c.Namespace, ReadersName(item)
		object.Labels = map[string]string{kube.LabelKind: ReadersKind}
		return c.Create(ctx, &object)
	})
	if err != nil {
		return nil, fmt.Errorf("recording who reads the directory: %w", err)
	}
	return found, nil
}

// firstReaders returns a new record. credential is the sole one, unless a node already has part of the directory, which
// an unknown credential must have fetched.
func firstReaders(ctx context.Context, c kube.Client, item *Item, credential content.Key) (*readers, error) {
	var entries v1alpha1.CacheEntryList
	if err := c.List(ctx, &entries, client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	for i := range entries.Items {
		spec := &entries.Items[i].Spec
		if spec.TenantNamespace == item.Namespace && (spec.FetchPolicy == v1alpha1.OnDemand) == item.OnDemand &&
			(spec.Key == string(item.Key) || pathOf(spec.URI) == pathOf(item.URI)) {
			return &readers{Format: format}, nil
		}
	}
	return &readers{Format: format, SoleCredential: credential}, nil
}

// pathOf returns a URI without its scheme and host, since those can be spelled in several ways.
func pathOf(uri string) string {
	_, rest, _ := strings.Cut(uri, "://")
	_, path, _ := strings.Cut(rest, "/")
	return strings.Trim(path, "/")
}
