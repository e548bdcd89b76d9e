package hf

import (
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// location is what a URI names.
type location struct {
	// kind is models, datasets or spaces.
	kind     string
	repo     string
	revision string
	// path is empty for the whole repository.
	path string
	// directory is false if path may be a file.
	directory bool
}

var (
	// uriShape splits an escaped URI into kind, owner, name, revision and path. Only the Hub's own refs have bare slashes.
	uriShape = regexp.MustCompile(`^(?:(models|datasets|spaces)/)?(\w[\w.-]*)/(\w[\w.-]*)(?:[@:](refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?$`)
	kinds    = []string{"models", "datasets", "spaces"}
)

func parse(uri *url.URL) (location, error) {
	parts := uriShape.FindStringSubmatch(uri.Host + uri.EscapedPath())
	switch host := strings.ToLower(uri.Host); {
	case host == "buckets":
		return location{}, fault.New(fault.InvalidSpec, "a Hugging Face bucket has no revisions to pin: publish the files in a repository")
	case host == "huggingface.co" || host == "hf.co":
		return location{}, fault.New(fault.InvalidSpec, "an hf URI has no host: write it like hf://owner/repo@revision/path")
	case parts == nil || parts[1] == "" && slices.Contains(kinds, host):
		return location{}, fault.New(fault.InvalidSpec, "the URI names no repository with its owner: write it like hf://owner/repo, hf://owner/repo@revision/path or hf://datasets/owner/repo")
	case uri.User != nil || uri.RawQuery != "":
		return location{}, fault.New(fault.InvalidSpec, "an hf URI takes no user info or query: put a token in the Secret's HF_TOKEN, and write a ? in a path as %%3F")
	}
	at := location{kind: parts[1], repo: parts[2] + "/" + parts[3], revision: "main"}
	if at.kind == "" {
		at.kind = "models"
	}
	if parts[4] != "" {
		at.revision, _ = url.PathUnescape(parts[4]) // EscapedPath is well formed.
	}
	path, _ := url.PathUnescape(parts[5])
	at.path = strings.TrimRight(path, "/")
	at.directory = at.path == "" || at.path != path
	if slices.ContainsFunc(strings.Split(at.revision+"/"+at.path, "/"), func(name string) bool { return name == "." || name == ".." }) {
		return location{}, fault.New(fault.InvalidSpec, `the URI has a "." or ".." element: write the path from the repository's root`)
	}
	return at, nil
}

// namesCommit reports whether the revision is a commit, and not a branch or a tag.
func (l location) namesCommit() bool { return sha1Hex.MatchString(strings.ToLower(l.revision)) }

// Immutable reports whether a URI names a commit.
func Immutable(uri *url.URL) bool {
	at, err := parse(uri)
	return err == nil && at.namesCommit()
}

// Name is an item's default name: the last element of its path, else its repository's name, without the revision.
func Name(uri *url.URL) string {
	at, err := parse(uri)
	if err != nil {
		return source.DefaultName(uri)
	}
	return source.DefaultName(&url.URL{Path: at.repo + "/" + at.path})
}

// CachePlace returns where Hugging Face's libraries look for what a URI names, without the commit.
func CachePlace(uri *url.URL) (content.HubPlace, error) {
	at, err := parse(uri)
	return content.HubPlace{Repository: at.kind + "--" + strings.ReplaceAll(at.repo, "/", "--"), Ref: at.revision, Path: at.path}, err
}

func escapePath(path string) string {
	names := strings.Split(path, "/")
	for i, name := range names {
		names[i] = strings.ReplaceAll(url.PathEscape(name), "+", "%2B")
	}
	return strings.Join(names, "/")
}
