// Package pin ties each job to one revision of a JobCache, so that all of the job's pods see the same bytes.
//
// A new pin is tentative: it may move to a newer revision until it is committed, just before the first pod's volume is
// mounted. After that only a service's pin can move, and only when its bytes are gone. A pin is stored in a ConfigMap,
// and each pod carries a copy from which a deleted pin can be recovered.
package pin

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/job"
)

// Kind is the value of kube.LabelKind on a pin's ConfigMap.
const Kind = "pin"

// The names of the indexes of pins' ConfigMaps, for List.
const (
	// ByJobCache takes "namespace/name".
	ByJobCache = "jobCache"
	// ByJob takes a job's id.
	ByJob = "job"
	// ByRevision takes a revision.ObjectName.
	ByRevision = "revision"
	// ByKey takes the entry key of an unversioned item, which is different for each job.
	ByKey = "key"
)

const (
	format    = 1
	dataKey   = "pin.json"
	maxOwners = 64
	// entriesByJob is the index of CacheEntries by the ids of the jobs that hold them.
	entriesByJob = "job"
)

// Pin records which revision of a JobCache a job uses. Its JSON form is stored, so the keys must not change.
type Pin struct {
	Format int         `json:"format"`
	Job    content.Job `json:"job"`
	// JobCache is NAME, or OWNER/NAME for one that another namespace shares.
	JobCache string `json:"jobCache"`
	Revision string `json:"revision"`
	// Serial is a random value that changes each time the pin is created or moved. It is part of the entry keys of
	// unversioned items, so that each job fetches its own copy of those.
	Serial string `json:"serial"`
	// Committed is set just before the first pod sees the revision. Until then the pin may move freely.
	Committed bool `json:"settled,omitempty"`
	// Digests has one element for each unversioned item, by entry key. The value is empty until the pin is committed,
	// and is then the digest that every node's copy must have.
	Digests map[content.Key]string `json:"digests,omitempty"`
	// Owners lists the owners of the job's pods. The pin is kept as long as one of them can create a pod.
	Owners []job.Owner `json:"owners,omitempty"`
	// Ownerless is set once the job has had a pod with no owner, or a pod that names its job with a label.
	Ownerless bool `json:"ownerless,omitempty"`
	// Stale, if set, says why one of the revision's items could not be checked. Each pod gets it as an event.
	Stale string `json:"stale,omitempty"`
	// Unreadable is the key of a service's on-demand item that its source no longer has.
	Unreadable content.Key `json:"unreadable,omitempty"`
	// Former lists on-demand items of earlier revisions that running pods still read. Only pins that an earlier release
	// wrote have any.
	Former []revision.Item `json:"former,omitempty"`

	object *corev1.ConfigMap
}

// Owner returns the JobCache that the pin is for.
func (p *Pin) Owner() client.ObjectKey {
	return job.Resolve(p.Job.Namespace, p.JobCache)
}

// AllOwners returns Owners. For a pin that was stored without them, it returns the owner that the job is named after.
func (p *Pin) AllOwners() []job.Owner {
	if named := job.OwnerByName(p.Job); named != nil && len(p.Owners) == 0 && !p.Ownerless {
		return []job.Owner{*named}
	}
	return p.Owners
}

// addOwner records a pod's owner, which is nil if the pod has none. It reports whether the pin changed.
func (p *Pin) addOwner(owner *job.Owner) bool {
	if owner == nil {
		changed := !p.Ownerless
		p.Ownerless = true
		return changed
	}
	if !slices.Contains(p.Owners, *owner) && len(p.Owners) >= maxOwners {
		owner = &job.Owner{} // An empty owner stands for all further owners, and its state is unknown.
	}
	changed := !slices.Contains(p.Owners, *owner)
	if changed {
		p.Owners = append(p.Owners, *owner)
	}
	return changed
}

func (p *Pin) copy() *job.PinCopy {
	pinCopy := &job.PinCopy{Revision: p.Revision, Serial: p.Serial}
	if len(p.Digests) > 0 {
		pinCopy.Digests = p.Digests
	}
	return pinCopy
}

// Decode reads a pin from its ConfigMap.
func Decode(object *corev1.ConfigMap) (*Pin, error) {
	pin := &Pin{object: object}
	if err := json.Unmarshal([]byte(object.Data[dataKey]), pin); err != nil {
		return nil, fmt.Errorf("ConfigMap %s: %w", object.Name, err)
	}
	if pin.Format != format {
		return nil, fmt.Errorf("ConfigMap %s has format %d, and this release reads %d", object.Name, pin.Format, format)
	}
	return pin, nil
}

func objectName(j content.Job, jobCache string) string {
	return "pin-" + string(content.KeyOf(j.Namespace, j.ID, jobCache))
}

// write creates or updates the pin's ConfigMap. It fails if another writer has done so since the pin was read.
func (p *Pin) write(ctx context.Context, c kube.Client) error {
	data, err := json.Marshal(p)
	if err != nil {
		return err
	}
	if p.object != nil {
		p.object.Data = map[string]string{dataKey: string(data)}
		return c.Update(ctx, p.object)
	}
	p.object = &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: c.Namespace, Name: objectName(p.Job, p.JobCache),
			Labels: map[string]string{kube.LabelKind: Kind},
		},
		Data: map[string]string{dataKey: string(data)},
	}
	return c.Create(ctx, p.object)
}

// Index adds the indexes of pins to the cache.
func Index(ctx context.Context, indexer client.FieldIndexer) error {
	for name, values := range map[string]func(*Pin) []string{
		ByJobCache: func(p *Pin) []string { return []string{p.Owner().String()} },
		ByJob:      func(p *Pin) []string { return []string{p.Job.ID} },
		ByRevision: func(p *Pin) []string { return []string{revision.ObjectName(p.Owner(), p.Revision)} },
		ByKey: func(p *Pin) (keys []string) {
			for key := range p.Digests {
				keys = append(keys, string(key))
			}
			return keys
		},
	} {
		err := indexer.IndexField(ctx, &corev1.ConfigMap{}, name, func(object client.Object) []string {
			pin, err := Decode(object.(*corev1.ConfigMap))
			if err != nil {
				return nil
			}
			return values(pin)
		})
		if err != nil {
			return err
		}
	}
	return indexer.IndexField(ctx, &v1alpha1.CacheEntry{}, entriesByJob, func(object client.Object) (ids []string) {
		for _, ref := range object.(*v1alpha1.CacheEntry).Status.Jobs {
			ids = append(ids, ref.ID)
		}
		return ids
	})
}

// List returns the pins' ConfigMaps that have a value in an index. They are shared with the informer cache, so the
// caller must not change them.
func List(ctx context.Context, c client.Reader, index, value string) ([]corev1.ConfigMap, error) {
	var list corev1.ConfigMapList
	err := c.List(ctx, &list, client.MatchingFields{index: value}, client.UnsafeDisableDeepCopy)
	return list.Items, err
}
