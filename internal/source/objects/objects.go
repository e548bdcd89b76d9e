// Package objects makes a Source out of an object store's three calls: describe, list and read. The sources for Google
// Cloud Storage and Azure Blob Storage are built on it.
package objects

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/spill"
)

// requestTimeout bounds each request of a check.
const requestTimeout = 15 * time.Second

// Object is what a store says about one key.
type Object struct {
	Key string
	// Version changes whenever the bytes do. It has no space in it.
	Version string
	// Checksum is as in content.Blob.
	Checksum      string
	Size, ModTime int64
	// Folder is true for an object that only stands for a folder.
	Folder bool
	// Unreadable, if set, says why the bytes cannot be had.
	Unreadable error
}

// Store is one bucket or container, with an item's credentials. Its errors are faults.
type Store interface {
	// Stat describes a key's object: the version that the URI names, or else the current one.
	Stat(ctx context.Context, key string) (Object, error)
	// List returns a page of the objects whose keys start with prefix. limit is 0 for as many as the store allows.
	// next is the token of the following page, and empty after the last.
	List(ctx context.Context, prefix, token string, limit int) (page []Object, next string, err error)
	// Get returns a successful response with the stored bytes of a version, or of the current one if that is empty.
	// byteRange is the value of a Range header, or empty.
	Get(ctx context.Context, key, version, byteRange string) (*http.Response, error)
	// Address names a key as it is really dialled, with no credential.
	Address(key string) string
	io.Closer
}

type objectSource struct {
	Store
	// key is an object's key, or a directory's prefix.
	key   string
	spill *spill.Dir
}

// NewSource returns the source of one object, or of all below a key for which IsDirectory holds.
func NewSource(store Store, key string, config source.Config) source.Source {
	return &objectSource{Store: store, key: key, spill: config.Spill}
}

// IsDirectory reports whether a key names all objects that start with it.
func IsDirectory(key string) bool { return key == "" || strings.HasSuffix(key, "/") }

func (s *objectSource) Resolve(ctx context.Context, keep func(string) bool) (source.Resolution, error) {
	resolved := source.Resolution{Origin: s.Address(s.key), Directory: IsDirectory(s.key)}
	var err error
	if resolved.Directory {
		resolved.Listing, err = s.list(ctx, keep)
	} else {
		var blob content.Blob
		blob, err = s.pinObject(ctx)
		resolved.Blobs, resolved.Version = []content.Blob{blob}, blob.Version
	}
	if advice := source.WildcardAdvice(s.key); advice != "" && fault.ReasonOf(err) == fault.NotFound {
		err = fault.New(fault.NotFound, "there is no %.300q: %s", s.key, advice)
	}
	if err != nil {
		return source.Resolution{}, err
	}
	return resolved, nil
}

func (s *objectSource) pinObject(parent context.Context) (content.Blob, error) {
	ctx, cancel := context.WithTimeout(parent, requestTimeout)
	defer cancel()
	object, err := s.Stat(ctx, s.key)
	if object.Folder || fault.ReasonOf(err) == fault.NotFound && s.isPrefix(ctx, s.key+"/") {
		return content.Blob{}, fault.New(fault.NotFound,
			"%.300q is a folder, not an object: add a / to the end of the URI to take it as a directory", s.key)
	}
	if err := cmp.Or(err, object.Unreadable); err != nil {
		return content.Blob{}, err
	}
	return blobOf("", object), s.readFirstByte(parent, s.key, object.Version, object.Size)
}

func (s *objectSource) isPrefix(ctx context.Context, prefix string) bool {
	page, _, err := s.List(ctx, prefix, "", 1)
	return err == nil && len(page) > 0
}

// blobOf returns an object's blob. If its key below the directory is not a path as it stands, the version keeps that key.
func blobOf(listedAs string, object Object) content.Blob {
	blob := content.Blob{
		Path: source.WithoutEmptyElements(listedAs), Version: object.Version, Checksum: object.Checksum,
		Size: object.Size, ModTime: object.ModTime,
	}
	if blob.Path != listedAs {
		blob.Version += " " + listedAs
	}
	return blob
}

// locate undoes blobOf.
func (s *objectSource) locate(blob content.Blob) (key, version string) {
	version, listedAs, _ := strings.Cut(blob.Version, " ")
	return s.key + cmp.Or(listedAs, blob.Path), version
}

func (s *objectSource) Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	key, version := s.locate(blob)
	span := source.Range{Size: blob.Size, Offset: offset, Length: length}
	resp, err := s.Get(ctx, key, version, span.Header()) //nolint:bodyclose // The caller closes what Body returns.
	if err != nil {
		return nil, source.GoneIsChanged(err)
	}
	return span.Body(resp)
}

// CheckRead implements source.FileChecker.
func (s *objectSource) CheckRead(ctx context.Context, file content.Blob) error {
	key, _ := s.locate(file)
	return s.readFirstByte(ctx, key, "", file.Size)
}

// readFirstByte proves that an object can be read and decrypted, which its description does not.
func (s *objectSource) readFirstByte(ctx context.Context, key, version string, size int64) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	resp, err := s.Get(ctx, key, version, source.Range{Size: content.UnknownSize, Length: min(size, 1)}.Header())
	switch reason := fault.ReasonOf(err); {
	case reason == fault.NotFound, reason == fault.SourceChanged:
		return fault.New(fault.SourceUnavailable, "%.300q changed while it was checked: wait until it has been written", key)
	case err != nil:
		return err
	}
	_, _ = io.CopyN(io.Discard, resp.Body, 1) // The connection can then be used again.
	return resp.Body.Close()
}
