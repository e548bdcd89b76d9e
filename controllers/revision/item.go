package revision

import (
	"context"
	"fmt"
	"net/url"
	"runtime/debug"
	"strconv"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
	"github.com/jobcache/jobcache/internal/text"
)

const (
	// listTimeout is long enough to list the largest directory. A source detects a dead server much sooner.
	listTimeout = 15 * time.Minute
	// maxShownVersion bounds how much of an item's version is shown.
	maxShownVersion = 256
)

// resolveItem resolves one item at its source. For a directory it also returns the packed listing, if that is small
// enough to store in the API server.
func (r *Resolver) resolveItem(
	ctx context.Context, namespace string, request Request, with credentials,
) (_ Item, _ []byte, err error) {
	c, err := r.connect(ctx, namespace, false, request.location, with)
	if err != nil {
		return Item{}, nil, err
	}
	defer func() {
		if with.account != nil && fault.ReasonOf(err) == fault.AccessDenied {
			err = fmt.Errorf("with the credentials of %s: %w", r.Identity.Describe(with.account, c.uri), err)
		}
	}()
	base := r.config(c)
	config := base
	config.Expected, config.ConfirmSize = request.expected(), true
	config.Previous, config.PreviousVersion = request.previousBlob(), request.sameURI.Version
	resolution, err := r.resolveSource(ctx, request.location, config)
	if err != nil {
		return Item{}, nil, err
	}
	defer resolution.Listing.Close()
	if request.OnDemand {
		if err := r.checkOnDemand(ctx, base, blobsOf(resolution)); err != nil {
			return Item{}, nil, err
		}
	}
	if err := r.ignoreReupload(ctx, &request, &resolution); err != nil {
		return Item{}, nil, err
	}
	// This is the one place that decides whether other namespaces may share the item.
	usedCredential := with.secret != nil || with.account != nil || source.MayHoldCredential(c.uri)
	resolution.Private = resolution.Private || config.Network.Local() || usedCredential && !resolution.WorldReadable
	item, packed, err := request.newItem(namespace, resolution)
	if err == nil && item.Directory != nil {
		// Cache the listing even if its proof fails, because the next proof resumes from it.
		r.listings.add(resolution.Listing)
		err = r.authorizeNewJob(ctx, &item, with, resolution.Listing)
	}
	if err != nil {
		return Item{}, nil, err
	}
	return item, packed, nil
}

func blobsOf(found source.Resolution) listing.Blobs {
	if found.Directory {
		return found.Listing.Blobs()
	}
	return listing.Of(found.Blobs...)
}

// resolveSource asks a source what it holds. The caller closes the result's Listing.
func (r *Resolver) resolveSource(
	ctx context.Context, location Location, config source.Config,
) (resolution source.Resolution, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	defer recoverPanic(ctx, config.URI, &err)
	filter, err := location.filter()
	if err != nil {
		return source.Resolution{}, err
	}
	config.Filter, config.Excluded = filter, filter.Excludes
	if r.listings != nil {
		config.Spill = r.listings.dir
	}
	from, err := schemes.New(config)
	if err != nil {
		return source.Resolution{}, err
	}
	defer from.Close()
	resolution, err = from.Resolve(ctx, filter.Keeps)
	if fault.ReasonOf(err) == fault.Internal {
		err = fault.New(fault.SourceUnavailable, "%w", err)
	}
	return resolution, err
}

// recoverPanic, when deferred, turns a panic into an error. Third-party libraries parse a tenant's Secret and the
// responses of a tenant's server, and a panic there must not take down the process that all tenants share.
func recoverPanic(ctx context.Context, uri *url.URL, err *error) {
	if recover() != nil {
		log.FromContext(ctx).Error(nil, "A source panicked", "uri", source.Redact(uri), "stack", string(debug.Stack()))
		*err = fault.New(fault.SourceUnavailable, "the client for its source crashed; "+
			"check the server and the Secret, and report this with the controller's log")
	}
}

// newItem builds an item from its source's resolution. For a directory it also returns the packed listing, if that is
// in memory.
func (r *Request) newItem(namespace string, found source.Resolution) (item Item, packed []byte, err error) {
	entry := content.Entry{
		Kind: content.File, URI: source.Redact(r.URI), Version: text.Clip(found.Version, maxShownVersion),
		SHA256: r.SHA256, StripComponents: r.StripComponents, OnDemand: r.OnDemand,
	}
	item = Item{Location: r.location, Origin: content.KeyOf(found.Origin), Item: content.Item{Name: r.Name, Entry: entry}}
	if r.Archive && r.URI.Scheme == "oci" && found.Directory && found.Listing.Files == 1 && !found.Listing.First.Unpack {
		// An OCI artifact with a single file can be used as that archive.
		found.Directory, found.Blobs = false, []content.Blob{found.Listing.First}
		found.Blobs[0].Path = ""
	}
	if item.Classpath, err = r.classpathOf(found); err != nil {
		return Item{}, nil, err
	}
	if item.Streaming, err = r.canStream(found); err != nil {
		return Item{}, nil, err
	}
	if item.MountPath, item.Hub = r.MountPath, r.Hub; r.Hub.Repository != "" {
		item.Hub.Commit = found.Version
	}
	if found.Private {
		item.Namespace = namespace
	}
	if r.Archive {
		item.Kind = content.Archive
	}
	if r.Digest != "" {
		if found.Directory {
			return Item{}, nil, fault.New(fault.InvalidSpec, "it is a directory, and #%s= is for one file; "+
				"remove that from the URI", r.DigestName())
		}
		found.Blobs[0].Digest = r.Digest
	}
	if found.Directory {
		packed, err = r.setDirectory(&item, found)
	} else {
		err = r.setBlob(&item, namespace, found)
		r.shareAcrossCommits(&item)
	}
	return item, packed, err
}

// canStream reports whether a Streaming item can be shown before it is fetched. That takes each file's name and size,
// and something that ties its bytes to one version. Otherwise the item acts as Eager.
func (r *Request) canStream(found source.Resolution) (bool, error) {
	if !r.Streaming {
		return false, nil
	}
	for blob, err := range blobsOf(found) {
		unversioned := blob.Version == "" && blob.Digest == "" && !r.Checksummed()
		if err != nil || blob.Unpack || blob.Size == content.UnknownSize || unversioned {
			return false, err
		}
	}
	return true, nil
}

// keyOf returns an entry's key. It hashes what identifies the bytes, how they are served, and who may see them.
func keyOf(entry *content.Entry, what ...string) content.Key {
	how := []string{strconv.Itoa(format), entry.Namespace, string(entry.Kind), strconv.Itoa(entry.StripComponents)}
	if entry.OnDemand {
		how = append(how, "on demand")
	}
	return content.KeyOf(append(how, what...)...)
}
