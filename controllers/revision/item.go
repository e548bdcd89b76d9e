package revision

import (
	"context"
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
	// listTimeout leaves time to list the largest directory. Sources notice a dead server far sooner.
	listTimeout = 15 * time.Minute
	// maxShownVersion bounds how much of an item's version is shown.
	maxShownVersion = 256
)

// resolveItem asks one item's source what it holds. For a directory it also returns the packed listing,
// if that is short enough for the API server.
func (r *Resolver) resolveItem(ctx context.Context, namespace string, request Request, secret source.Secret) (Item, []byte, error) {
	network := r.network(namespace, false)
	resolution, err := r.ask(ctx, request.location, source.Config{
		URI: request.uri, Secret: secret, Network: network, Expected: request.expected(), Previous: request.previousBlob(),
		PreviousVersion: request.sameURI.Version, ConfirmSize: true,
	})
	if err != nil {
		return Item{}, nil, err
	}
	defer resolution.Listing.Close()
	if request.onDemand {
		if err := r.checkOnDemand(ctx, network, request, secret, blobsOf(resolution)); err != nil {
			return Item{}, nil, err
		}
	}
	if err := r.ignoreReupload(ctx, &request, &resolution); err != nil {
		return Item{}, nil, err
	}
	resolution.Private = resolution.Private || network.Local()
	item, packed, err := request.pin(namespace, resolution)
	if err == nil && item.Directory != nil {
		r.listings.add(resolution.Listing) // even if its proof fails, as the next goes on from it
		err = r.admit(ctx, &item, secret, resolution.Listing)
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

// ask returns a resolution whose Listing the caller closes.
func (r *Resolver) ask(ctx context.Context, location Location, config source.Config) (resolution source.Resolution, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	defer survive(ctx, config.URI, &err)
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

// survive, when deferred, turns a panic into an error. A tenant's server and Secret are parsed by other people's code, and all tenants share this process.
func survive(ctx context.Context, uri *url.URL, err *error) {
	if recover() != nil {
		log.FromContext(ctx).Error(nil, "A source panicked", "uri", source.Redact(uri), "stack", string(debug.Stack()))
		*err = fault.New(fault.SourceUnavailable, "its client failed on what it was given; check the server and the Secret, and report this with the controller's log")
	}
}

// pin makes an item of what the source said. For a directory it also returns the packed listing, if that is in memory.
func (r *Request) pin(namespace string, found source.Resolution) (item Item, packed []byte, err error) {
	item = Item{Location: r.location, Origin: content.KeyOf(found.Origin), Item: content.Item{Name: r.Name, Entry: content.Entry{
		Kind: content.File, URI: source.Redact(r.uri), Version: text.Clip(found.Version, maxShownVersion),
		SHA256: r.sha256, StripComponents: r.stripComponents, OnDemand: r.onDemand,
	}}}
	if r.Archive && r.uri.Scheme == "oci" && found.Directory && found.Listing.Files == 1 && !found.Listing.First.Unpack {
		// An artifact of one file stands for that file.
		found.Directory, found.Blobs = false, []content.Blob{found.Listing.First}
		found.Blobs[0].Path = ""
	}
	if item.Classpath, err = r.classpathOf(found); err != nil {
		return Item{}, nil, err
	}
	if found.Private {
		item.Namespace = namespace
	}
	if r.Archive {
		item.Kind = content.Archive
	}
	if r.digest != "" {
		if found.Directory {
			return Item{}, nil, fault.New(fault.InvalidSpec, "it is a directory, and #%s= is for one file; remove that from the URI", r.digestName())
		}
		found.Blobs[0].Digest = r.digest
	}
	if found.Directory {
		packed, err = r.pinDirectory(&item, found)
	} else {
		err = r.pinBlob(&item, namespace, found)
		r.shareAcrossCommits(&item)
	}
	return item, packed, err
}

// keyOf hashes what the bytes are together with how they are served and who may see them.
func keyOf(entry *content.Entry, what ...string) content.Key {
	how := []string{strconv.Itoa(format), entry.Namespace, string(entry.Kind), strconv.Itoa(entry.StripComponents)}
	if entry.OnDemand {
		how = append(how, "on demand")
	}
	return content.KeyOf(append(how, what...)...)
}
