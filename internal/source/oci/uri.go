package oci

import (
	"cmp"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"oras.land/oras-go/v2/registry"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const dockerHub = "registry-1.docker.io"

var (
	dockerHubNames = []string{"docker.io", "index.docker.io", "registry.hub.docker.com", dockerHub}
	// pathShape splits a URI's path into repository, tag, digest and a path within the artifact.
	// A repository's name may have slashes, so only a tag or a digest can show where that path begins.
	pathShape = regexp.MustCompile(`(?s)^/([^:@]*[^:@/])(?::([^/@]+))?(?:@([^/]+))?(?:/(.*))?$`)
)

// location is what a URI names.
type location struct {
	ref registry.Reference
	// path is empty for the whole artifact.
	path string
	// directory is false if path may be a file.
	directory bool
}

func parse(uri *url.URL) (location, error) {
	if uri.User != nil || uri.RawQuery != "" {
		return location{}, fault.New(fault.InvalidSpec, "an oci URI takes no user info or query: put the login in a pull secret, and name that in secretRef")
	}
	parts := pathShape.FindStringSubmatch(uri.Path)
	if parts == nil || uri.Hostname() == "" || strings.ContainsAny(parts[4], ":@") && parts[2]+parts[3] == "" {
		return location{}, fault.New(fault.InvalidSpec, "the URI names no registry and repository: write it like oci://registry.example.org/team/model:v1")
	}
	name, tag, digest, path := parts[1], parts[2], strings.ToLower(parts[3]), parts[4]
	at := location{
		ref:  registry.Reference{Registry: canonicalRegistry(uri.Host), Repository: name, Reference: cmp.Or(digest, tag, "latest")},
		path: strings.TrimRight(path, "/"),
	}
	at.directory = at.path == "" || at.path != path
	if at.ref.Registry == dockerHub && !strings.Contains(at.ref.Repository, "/") {
		at.ref.Repository = "library/" + at.ref.Repository
	}
	switch {
	case at.ref.ValidateRepository() != nil:
		return location{}, fault.New(fault.InvalidSpec, "%.300q is not a repository's name: use lower-case letters and digits, joined by . _ - or /", at.ref.Repository)
	case digest != "" && at.ref.ValidateReferenceAsDigest() != nil:
		return location{}, fault.New(fault.InvalidSpec, "what follows the @ is not a digest: write sha256: and 64 hex digits, or put a : before a tag")
	case digest == "" && at.ref.ValidateReferenceAsTag() != nil:
		return location{}, fault.New(fault.InvalidSpec, "%.200q is not a tag: use up to 128 letters, digits and . _ -, or put an @ before a digest", at.ref.Reference)
	}
	return at, nil
}

// Repository returns the registry and the repository that a URI names.
func Repository(uri *url.URL) (registry, repository string, err error) {
	at, err := parse(uri)
	return at.ref.Registry, at.ref.Repository, err
}

func canonicalRegistry(host string) string {
	if host = strings.ToLower(host); slices.Contains(dockerHubNames, host) {
		return dockerHub
	}
	return host
}

// Immutable reports whether a URI names a digest, and not only a tag.
func Immutable(uri *url.URL) bool {
	at, err := parse(uri)
	return err == nil && isDigest(at.ref.Reference)
}

// Name is an item's default name: the last element of its path, else of its repository, without the tag or digest.
func Name(uri *url.URL) string {
	at, err := parse(uri)
	if err != nil {
		return source.DefaultName(uri)
	}
	return source.DefaultName(&url.URL{Path: at.ref.Repository + "/" + at.path})
}
