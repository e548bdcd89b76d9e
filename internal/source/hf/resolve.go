package hf

import (
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	answerTimeout  = 15 * time.Second
	maxAnswerBytes = 32 << 20
	// maxPages, of 1,000 entries each, ends a listing of which include and exclude keep next to nothing.
	maxPages = 10_000
)

var (
	sha1Hex   = regexp.MustCompile(`^[0-9a-f]{40}$`)
	sha256Hex = regexp.MustCompile(`^[0-9a-f]{64}$`)
	nextLink  = regexp.MustCompile(`<([^>]*)>\s*;\s*rel="?next\b`)
)

// Resolve gives each blob the commit as its Version. Its Digest tells whether it differs between commits.
func (r *repository) Resolve(ctx context.Context, keep func(string) bool) (source.Resolution, error) {
	resolved := source.Resolution{Origin: r.apiURL(escapePath(r.path)), Private: r.private}
	if !r.directory {
		blob, err := r.stat(ctx, r.revision, "")
		if err == nil {
			resolved.Version, resolved.Blobs = blob.Version, []content.Blob{blob}
			return resolved, nil
		}
		if fault.ReasonOf(err) != fault.NotFound {
			return source.Resolution{}, err
		}
	}
	var info struct{ SHA string }
	if _, err := r.call(ctx, r.apiURL("revision/"+url.PathEscape(r.revision)+"?expand=sha"), &info); err != nil {
		return source.Resolution{}, err
	}
	if !sha1Hex.MatchString(info.SHA) {
		return source.Resolution{}, r.notHub("no commit")
	}
	files, largest, err := r.list(ctx, info.SHA, keep)
	if err != nil {
		return source.Resolution{}, err
	}
	if files.Files > 0 {
		// Anyone may list a gated repository, and read its card and licence. The largest file is what the gate is for.
		if _, err := r.stat(ctx, info.SHA, largest.Path); err != nil {
			files.Close()
			return source.Resolution{}, err
		}
	}
	resolved.Directory, resolved.Version, resolved.Listing = true, info.SHA, files
	return resolved, nil
}

func gatedSize(blob content.Blob) int64 {
	if strings.HasPrefix(blob.Path, "README") || strings.HasPrefix(blob.Path, "LICENSE") {
		return -1
	}
	return blob.Size
}

// stat pins one file, and proves that it may be downloaded.
func (r *repository) stat(ctx context.Context, revision, blobPath string) (content.Blob, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	resp, err := r.send(ctx, http.MethodHead, r.fileURL(revision, blobPath), "")
	if err != nil {
		return content.Blob{}, err
	}
	defer resp.Body.Close()
	if resp.StatusCode >= http.StatusBadRequest {
		return content.Blob{}, r.explain(resp)
	}
	blob := content.Blob{Version: headerOnTheWay(resp, "X-Repo-Commit"), Size: resp.ContentLength}
	if !sha1Hex.MatchString(blob.Version) {
		return content.Blob{}, r.notHub("no commit")
	}
	if size, err := strconv.ParseUint(resp.Header.Get("X-Linked-Size"), 10, 63); err == nil {
		blob.Size = int64(size)
	}
	etag := headerOnTheWay(resp, "X-Linked-Etag")
	if etag == "" && resp.Header.Get("X-Repo-Commit") != "" {
		etag = resp.Header.Get("ETag")
	}
	blob.Digest = digestOf(strings.Trim(strings.TrimPrefix(etag, "W/"), `"`))
	return blob, nil
}

// headerOnTheWay looks in resp, and then in the redirects that led to it.
func headerOnTheWay(resp *http.Response, name string) string {
	for ; resp != nil; resp = resp.Request.Response {
		if value := resp.Header.Get(name); value != "" {
			return value
		}
	}
	return ""
}

// digestOf is empty for a hash that the Hub has masked.
func digestOf(hash string) string {
	switch {
	case sha256Hex.MatchString(hash):
		return "sha256:" + hash
	case sha1Hex.MatchString(hash):
		return "git-sha1:" + hash
	}
	return ""
}

type treeEntry struct {
	Type, Path, OID string
	Size            int64
	LFS             *struct{ OID string }
}

// list also returns the file of the greatest gatedSize.
func (r *repository) list(ctx context.Context, commit string, keep func(string) bool) (files *listing.Listing, largest content.Blob, err error) {
	blobs := listing.NewSorter(r.spill)
	defer blobs.Close()
	err = r.walk(ctx, commit, keep, func(blob content.Blob) error {
		if blobs.Len() == content.MaxFiles {
			return fault.New(fault.TooLarge, "the directory has more than %d files, which is the limit: name a sub-directory, or narrow it with include or exclude", content.MaxFiles)
		}
		if blobs.Len() == 0 || gatedSize(blob) > gatedSize(largest) {
			largest = blob
		}
		return blobs.Add(blob)
	})
	if err == nil {
		files, err = listing.Write(r.spill, source.CheckListing(blobs.Sorted(ctx)))
	}
	return files, largest, err
}

func (r *repository) walk(ctx context.Context, commit string, keep func(string) bool, visit func(content.Blob) error) error {
	tree, prefix := r.apiURL("tree/"+commit), ""
	if r.path != "" {
		tree, prefix = tree+"/"+url.PathEscape(r.path), r.path+"/"
	}
	query, found := "recursive=true&expand=false", false
	for range maxPages {
		var page []treeEntry
		header, err := r.call(ctx, tree+"?"+query, &page)
		if err != nil {
			return err
		}
		for _, entry := range page {
			path, below := strings.CutPrefix(entry.Path, prefix)
			if entry.Type != "file" || !below {
				continue
			}
			if found = true; !keep(path) {
				continue
			}
			if entry.LFS != nil {
				entry.OID = entry.LFS.OID // The entry's own is that of the pointer.
			}
			if err := visit(content.Blob{Path: path, Version: commit, Size: entry.Size, Digest: digestOf(entry.OID)}); err != nil {
				return err
			}
		}
		link := nextLink.FindStringSubmatch(strings.Join(header.Values("Link"), ","))
		if link == nil {
			if !found {
				return fault.New(fault.NotFound, "%s has no file under %.300q at %.100q: check the path and the revision", r.repo, "/"+prefix, r.revision)
			}
			return nil
		}
		// Only the cursor is taken, as mirrors pass on links that name the Hub itself.
		_, next, _ := strings.Cut(link[1], "?")
		if next == "" || next == query {
			return r.notHub("a next page that leads nowhere")
		}
		query = next
	}
	return fault.New(fault.TooLarge, "the listing has more than %d pages, which is the limit: name a sub-directory", maxPages)
}

// call decodes an answer of the Hub's API.
func (r *repository) call(ctx context.Context, address string, into any) (http.Header, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	resp, err := r.send(ctx, http.MethodGet, address, "")
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, r.explain(resp)
	}
	return resp.Header, source.DecodeAnswer(ctx, resp.Body, maxAnswerBytes, func(body []byte) error {
		if json.Unmarshal(body, into) != nil {
			return r.notHub("something other than its API's JSON")
		}
		return nil
	})
}

func (r *repository) notHub(what string) error {
	return fault.New(fault.SourceUnavailable, "%s answered with %s, unlike the Hub: check the Secret's HF_ENDPOINT, and any proxy on the way", r.endpoint.Host, what)
}
