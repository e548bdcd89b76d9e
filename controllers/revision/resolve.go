package revision

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"path"
	"runtime/debug"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
	"github.com/jobcache/jobcache/internal/text"
)

const (
	itemsAtOnce = 32
	// listTimeout leaves time to list the largest directory. Sources notice a dead server far sooner.
	listTimeout = 15 * time.Minute
	// maxVersion bounds what a server can make us store for an item, and maxShownVersion what we show of it.
	maxVersion      = 2048
	maxShownVersion = 256
)

// Resolver asks sources what they hold.
type Resolver struct {
	Client  kube.Client
	Network *source.Network
	// BaseURI and Retention are the chart's defaults.
	BaseURI   string
	Retention time.Duration
	// NoOnDemand refuses items with that policy.
	NoOnDemand bool
}

// finding is what one look at a JobCache's sources gave.
type finding struct {
	record *Record
	// listings are the packed listings of the record's directories, by digest.
	listings map[string][]byte
	// secrets changes whenever a Secret that was used does. It is set even if a source failed.
	secrets string
}

func (r *Resolver) resolve(ctx context.Context, jc *v1alpha1.JobCache) (finding, error) {
	requests, err := Parse(&jc.Spec, r.BaseURI)
	if err != nil {
		return finding{}, err
	}
	secrets, fingerprint, err := r.secrets(ctx, jc.Namespace, requests)
	if err != nil {
		return finding{}, err
	}
	record := &Record{
		Format: format, Namespace: jc.Namespace, JobCache: jc.Name,
		MountPath: MountPath(&jc.Spec), Retention: r.Retention, Items: make([]Item, len(requests)),
		WorkingDirLinks: jc.Spec.WorkingDirLinks,
	}
	if jc.Spec.Retention != nil {
		record.Retention = jc.Spec.Retention.Duration
	}

	packed := make([][]byte, len(requests))
	failures := make([]error, len(requests))
	var group errgroup.Group
	group.SetLimit(itemsAtOnce)
	for i, request := range requests {
		group.Go(func() error {
			resolution, err := r.ask(ctx, request.location, source.Config{URI: request.uri, Secret: secrets[request.location.Secret]})
			if err == nil && request.onDemand {
				err = r.checkOnDemand(ctx, request, secrets[request.location.Secret], resolution.Blobs)
			}
			if err == nil {
				record.Items[i], packed[i], err = request.pin(jc.Namespace, resolution)
			}
			if err != nil {
				failures[i] = fmt.Errorf("item %q (%s): %w", request.Name, source.Redact(request.uri), err)
			}
			return nil
		})
	}
	_ = group.Wait() // every item is asked, so that the worst failure is the one reported

	found := finding{record: record, listings: map[string][]byte{}, secrets: fingerprint}
	for i, item := range record.Items {
		if item.Directory != nil {
			found.listings[item.Directory.Digest] = packed[i]
		}
	}
	return found, worst(failures)
}

// MountPath is where a spec's labelled pods see the items.
func MountPath(spec *v1alpha1.JobCacheSpec) string {
	return path.Clean(cmp.Or(spec.MountPath, v1alpha1.DefaultMountPath))
}

func (r *Resolver) ask(ctx context.Context, location Location, config source.Config) (resolution source.Resolution, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	defer survive(ctx, config.URI, &err)
	keep, err := location.filter()
	if err != nil {
		return source.Resolution{}, err
	}
	config.Network, config.Excluded = r.Network, location.excluded()
	from, err := schemes.New(config)
	if err != nil {
		return source.Resolution{}, err
	}
	defer from.Close()
	resolution, err = from.Resolve(ctx, keep)
	if fault.ReasonOf(err) == fault.Internal {
		err = fault.New(fault.SourceUnavailable, "%w", err)
	}
	return resolution, err
}

// survive, when deferred, turns a panic into an error. A tenant's server and Secret are parsed by other people's code, and all tenants share this process.
func survive(ctx context.Context, uri *url.URL, err *error) {
	if recover() != nil {
		log.FromContext(ctx).Error(nil, "A source panicked", "uri", source.Redact(uri), "stack", string(debug.Stack()))
		*err = fault.New(fault.SourceUnavailable, "its client failed on what it was given; check the server and the Secret, and report this with the controller's log")
	}
}

// pin makes an item of what the source said. For a directory it also returns the packed listing.
func (r *Request) pin(namespace string, found source.Resolution) (item Item, packed []byte, err error) {
	item = Item{Location: r.location, Origin: content.KeyOf(found.Origin), Item: content.Item{Name: r.Name, Entry: content.Entry{
		Kind: content.File, URI: source.Redact(r.uri), Version: text.Clip(found.Version, maxShownVersion),
		SHA256: r.sha256, StripComponents: r.stripComponents, OnDemand: r.onDemand,
	}}}
	if r.Archive && r.uri.Scheme == "oci" && len(found.Blobs) == 1 && !found.Blobs[0].Unpack { // an artifact of one file stands for that file
		found.Directory, found.Blobs[0].Path = false, ""
	}
	item.Classpath = r.classpathOf(found)
	if found.Private {
		item.Namespace = namespace
	}
	if r.Archive {
		item.Kind = content.Archive
	}
	if found.Directory {
		packed, err = r.pinDirectory(&item, found)
	} else {
		err = r.pinBlob(&item, found)
	}
	return item, packed, err
}

func (r *Request) pinBlob(item *Item, found source.Resolution) error {
	blob := found.Blobs[0]
	if r.location.filtered() {
		return fault.New(fault.InvalidSpec, "include and exclude choose among a directory's files, but this is one file; remove them, or name the directory")
	}
	if len(blob.Version) > maxVersion {
		return fault.New(fault.TooLarge, "the source's version of it has %d bytes, and the limit is %d; have the server send a shorter ETag", len(blob.Version), maxVersion)
	}
	item.Blob, item.Size = &blob, blob.Size
	item.Key = keyOf(&item.Entry, "blob", found.Origin, blob.Version, blob.Digest, strconv.FormatInt(blob.Size, 10), r.sha256)
	if r.sha256 != "" {
		item.DigestKey = keyOf(&item.Entry, "sha256", r.sha256)
	}
	return nil
}

func (r *Request) pinDirectory(item *Item, found source.Resolution) ([]byte, error) {
	switch {
	case r.Archive:
		return nil, fault.New(fault.InvalidSpec, "it is a directory, not an archive; list it under files, or add /<path> to the URI to name an archive in it")
	case r.sha256 != "":
		return nil, fault.New(fault.InvalidSpec, "it is a directory, and sha256 is for one file; remove sha256")
	case len(found.Blobs) == 0 && r.location.filtered():
		return nil, fault.New(fault.NotFound, "include and exclude leave none of its files; correct the patterns")
	}
	if err := source.CheckListing(found.Blobs); err != nil {
		return nil, err
	}
	packed, digest, err := listing.Pack(found.Blobs)
	if err != nil {
		return nil, err
	}
	item.Kind, item.Directory = content.Directory, &Directory{Digest: digest}
	for _, blob := range found.Blobs {
		item.Size += max(blob.Size, 0)
		item.Directory.NewestModTime = max(item.Directory.NewestModTime, blob.ModTime)
	}
	item.Version = cmp.Or(item.Version, digest[:idLength])
	item.Key = keyOf(&item.Entry, "listing", found.Origin, digest)
	if !r.onDemand { // which has no files for the next version to link
		item.Lineage = keyOf(&item.Entry, "lineage", found.Origin)
	}
	return packed, nil
}

// keyOf hashes what the bytes are together with how they are served and who may see them.
func keyOf(entry *content.Entry, what ...string) content.Key {
	how := []string{strconv.Itoa(format), entry.Namespace, string(entry.Kind), strconv.Itoa(entry.StripComponents)}
	if entry.OnDemand {
		how = append(how, "on demand")
	}
	return content.KeyOf(append(how, what...)...)
}

// secrets reads each Secret that requests name, and gives a fingerprint of their versions.
func (r *Resolver) secrets(ctx context.Context, namespace string, requests []Request) (map[string]source.Secret, string, error) {
	secrets := map[string]source.Secret{}
	var versions []string
	for _, request := range requests {
		name := request.location.Secret
		if _, read := secrets[name]; read || name == "" {
			continue
		}
		secret, version, err := r.secret(ctx, namespace, name)
		if err != nil {
			return nil, "", fmt.Errorf("item %q: %w", request.Name, err)
		}
		secrets[name], versions = secret, append(versions, version)
	}
	return secrets, string(content.KeyOf(versions...)), nil
}

// secret returns nil for the empty name, and otherwise a map even if the Secret has no data.
func (r *Resolver) secret(ctx context.Context, namespace, name string) (data source.Secret, version string, err error) {
	if name == "" {
		return nil, "", nil
	}
	var secret corev1.Secret
	if err := r.Client.Live.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, &secret); apierrors.IsNotFound(err) {
		return nil, "", fault.New(fault.SecretNotFound, "there is no Secret %q in namespace %q; create it, or correct secretRef.name", name, namespace)
	} else if err != nil {
		return nil, "", err
	}
	if secret.Data == nil {
		secret.Data = source.Secret{}
	}
	return secret.Data, string(secret.UID) + "/" + secret.ResourceVersion, nil
}
