package hf

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	commitHeader    = "X-Repo-Commit"
	gitDigestPrefix = "git-sha1:"
)

var (
	sha1Hex   = regexp.MustCompile(`^[0-9a-f]{40}$`)
	sha256Hex = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

// Resolve gives the commit as the version of the item and of each blob. A blob's Digest tells whether it differs
// between commits. A check that finds no new commit costs one HEAD of a file, and no call of the Hub's API.
func (r *repository) Resolve(ctx context.Context, keep func(string) bool) (source.Resolution, error) {
	resolved := source.Resolution{Origin: r.origin()}
	head, err := r.statLastProbe(ctx)
	if err != nil {
		return source.Resolution{}, err
	}
	if head.Version == "" && !r.directory {
		blob, err := r.resolveFile(ctx)
		if err == nil {
			resolved.Version, resolved.Blobs = blob.Version, []content.Blob{blob}
			return resolved, nil
		}
		if fault.ReasonOf(err) != fault.NotFound {
			return source.Resolution{}, err
		}
	}
	dir, err := r.resolveDirectory(ctx, head, keep)
	if err != nil {
		return source.Resolution{}, err
	}
	resolved.Directory, resolved.Version, resolved.Listing = true, dir.commit, dir.files
	return resolved, nil
}

// mayKeepPrevious reports whether the last check's commit could stand for a later one.
func (r *repository) mayKeepPrevious(commit string) bool {
	return commit != r.previousCommit && sha1Hex.MatchString(r.previousCommit) && !r.namesCommit()
}

func (r *repository) resolveFile(ctx context.Context) (content.Blob, error) {
	current, err := r.stat(ctx, r.revision, "")
	if err != nil {
		return content.Blob{}, err
	}
	return r.preferPreviousFile(ctx, current), nil
}

// preferPreviousFile returns the file at the last check's commit if it is the same there, and otherwise current.
// It asks for that commit each time, because squashing a history deletes it.
func (r *repository) preferPreviousFile(ctx context.Context, current content.Blob) content.Blob {
	if current.Digest == "" || !r.mayKeepPrevious(current.Version) {
		return current
	}
	previous, err := r.stat(ctx, r.previousCommit, "")
	if err != nil || previous.Digest != current.Digest || previous.Size != current.Size {
		return current
	}
	return previous
}

// statLastProbe asks for the file with which the directory's last check proved access. That gives the current commit
// too. The result is zero if there was no such check, or if the file can no longer be read.
func (r *repository) statLastProbe(ctx context.Context) (content.Blob, error) {
	probe, ok := r.cache.Get(r.probeKey())
	if !ok {
		return content.Blob{}, nil
	}
	blob, err := r.stat(ctx, r.revision, string(probe))
	if reason := fault.ReasonOf(err); reason == fault.NotFound || reason == fault.AccessDenied {
		return content.Blob{}, nil // The whole check finds another file, or the right message.
	}
	return blob, err
}

func (r *repository) probeKey() string {
	return fmt.Sprintf("probe %q %q %q", r.revision, r.filter.Include, r.filter.Exclude)
}

// resolveDirectory lists the current commit, and proves access to it. head is the result of statLastProbe.
func (r *repository) resolveDirectory(ctx context.Context, head content.Blob, keep func(string) bool) (directory, error) {
	commit := head.Version
	if commit == "" {
		var err error
		if commit, err = r.currentCommit(ctx); err != nil {
			return directory{}, err
		}
	}
	current, err := r.list(ctx, commit, keep)
	if err != nil || current.files.Files == 0 {
		return current, err
	}
	if current.probe.Path != head.Path {
		if _, err := r.stat(ctx, commit, current.probe.Path); err != nil {
			current.files.Close()
			return directory{}, err
		}
		r.cache.Put(r.probeKey(), []byte(current.probe.Path))
	}
	return r.preferPreviousDirectory(ctx, current, keep), nil
}

// preferPreviousDirectory is preferPreviousFile for a directory. It closes the listing that it does not return.
func (r *repository) preferPreviousDirectory(ctx context.Context, current directory, keep func(string) bool) directory {
	if current.contentDigest == "" || !r.mayKeepPrevious(current.commit) {
		return current
	}
	previous, err := r.list(ctx, r.previousCommit, keep)
	if err == nil && previous.contentDigest == current.contentDigest {
		// The listing may have come from the cache, so it does not show that the commit is still there.
		if _, err := r.stat(ctx, previous.commit, previous.probe.Path); err == nil {
			current.files.Close()
			return previous
		}
	}
	previous.files.Close()
	return current
}

func (r *repository) currentCommit(ctx context.Context) (string, error) {
	if r.namesCommit() {
		return strings.ToLower(r.revision), nil
	}
	var info struct{ SHA string }
	if _, err := r.callAPI(ctx, r.apiURL("revision/"+url.PathEscape(r.revision)+"?expand=sha"), &info); err != nil {
		return "", err
	}
	if !sha1Hex.MatchString(info.SHA) {
		return "", r.notHub("no commit")
	}
	return info.SHA, nil
}

// stat pins one file, and proves that it may be downloaded.
func (r *repository) stat(ctx context.Context, revision, blobPath string) (content.Blob, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	resp, err := r.send(ctx, http.MethodHead, r.fileURL(revision, blobPath), "")
	if err != nil {
		return content.Blob{}, err
	}
	defer resp.Body.Close()
	if resp.StatusCode >= http.StatusBadRequest {
		return content.Blob{}, r.explain(resp)
	}
	blob := content.Blob{Path: blobPath, Version: headerAlongRedirects(resp, commitHeader), Size: resp.ContentLength}
	if !sha1Hex.MatchString(blob.Version) {
		return content.Blob{}, r.notHub("no commit")
	}
	if size, err := strconv.ParseUint(resp.Header.Get("X-Linked-Size"), 10, 63); err == nil {
		blob.Size = int64(size)
	}
	// Only the Hub's own ETag is a digest of the file. The CDN's looks like one, and is not.
	etag := headerAlongRedirects(resp, "X-Linked-Etag")
	if etag == "" && resp.Header.Get(commitHeader) != "" {
		etag = resp.Header.Get("ETag")
	}
	blob.Digest = digestOf(strings.Trim(strings.TrimPrefix(etag, "W/"), `"`))
	return blob, nil
}

// headerAlongRedirects looks in resp, and then in the redirects that led to it.
func headerAlongRedirects(resp *http.Response, name string) string {
	for ; resp != nil; resp = resp.Request.Response {
		if value := resp.Header.Get(name); value != "" {
			return value
		}
	}
	return ""
}

// digestOf returns "" for a hash that the Hub has masked, as it does for those who have not passed a gate.
func digestOf(hash string) string {
	switch {
	case sha256Hex.MatchString(hash):
		return "sha256:" + hash
	case sha1Hex.MatchString(hash):
		return gitDigestPrefix + hash
	}
	return ""
}
