package hf

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	maxAnswerBytes = 32 << 20
	// maxPages, of 1,000 entries each, ends a listing of which include and exclude keep almost nothing.
	maxPages = 10_000
)

var nextLink = regexp.MustCompile(`<([^>]*)>\s*;\s*rel="?next\b`)

// directory is the wanted files of one commit.
type directory struct {
	commit string
	files  *listing.Listing
	// probe is the file with which to prove access.
	probe content.Blob
	// contentDigest is equal for two commits in which the files are the same. It is empty if a file has no digest.
	contentDigest string
}

// list returns a directory, whose files the caller closes.
func (r *repository) list(ctx context.Context, commit string, keep func(string) bool) (directory, error) {
	dir, sorter := directory{commit: commit}, listing.NewSorter(r.spill)
	defer sorter.Close()
	err := r.walk(ctx, commit, func(blob content.Blob) error {
		if !keep(blob.Path) {
			return nil
		}
		if sorter.Len() == content.MaxFiles {
			return fault.New(fault.TooLarge, "the directory has more than %d files, which is the limit: "+
				"name a sub-directory, or narrow it with include or exclude", content.MaxFiles)
		}
		if sorter.Len() == 0 || probeRank(blob) > probeRank(dir.probe) {
			dir.probe = blob
		}
		return sorter.Add(blob)
	})
	if err != nil {
		return directory{}, err
	}
	hash, allHaveDigests := sha256.New(), true
	dir.files, err = listing.Write(r.spill, func(yield func(content.Blob, error) bool) {
		for blob, err := range source.CheckListing(sorter.Sorted(ctx)) {
			fmt.Fprintln(hash, len(blob.Path), blob.Path, blob.Size, blob.Digest)
			allHaveDigests = allHaveDigests && blob.Digest != ""
			if !yield(blob, err) {
				return
			}
		}
	})
	if allHaveDigests {
		dir.contentDigest = string(hash.Sum(nil))
	}
	return dir, err
}

// probeRank prefers the largest file. Anyone may list a gated repository and read its card and licence,
// so those prove nothing.
func probeRank(blob content.Blob) int64 {
	if strings.HasPrefix(blob.Path, "README") || strings.HasPrefix(blob.Path, "LICENSE") {
		return -1
	}
	return blob.Size
}

// walk visits every file below the URI's path. A commit never changes, so its files are cached.
func (r *repository) walk(ctx context.Context, commit string, visit func(content.Blob) error) error {
	key := "tree " + commit
	if packed, ok := r.cache.Get(key); ok {
		return visitAll(listing.FromBytes(packed, "").Blobs(), visit)
	}
	// Packed pages, end to end, read as one listing.
	var packed []byte
	cacheable := true
	err := r.eachPage(ctx, commit, func(files []content.Blob) error {
		// A masked digest is not cached, because the Hub shows it once the token has passed the gate.
		masked := slices.ContainsFunc(files, func(file content.Blob) bool { return file.Digest == "" })
		cacheable = cacheable && !masked && len(packed) <= source.MaxCachedBytes
		if cacheable {
			page, _, err := listing.Pack(files)
			if err != nil {
				return err
			}
			packed = append(packed, page...)
		}
		return visitAll(listing.Of(files...), visit)
	})
	if err == nil && cacheable {
		r.cache.Put(key, packed)
	}
	return err
}

func visitAll(blobs listing.Blobs, visit func(content.Blob) error) error {
	for blob, err := range blobs {
		if err == nil {
			err = visit(blob)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

type treeEntry struct {
	Type, Path, OID string
	Size            int64
	LFS             *struct{ OID string }
}

// eachPage asks the Hub for the files below the URI's path.
func (r *repository) eachPage(ctx context.Context, commit string, visit func([]content.Blob) error) error {
	treeURL, prefix := r.apiURL("tree/"+commit), ""
	if r.path != "" {
		treeURL, prefix = treeURL+"/"+url.PathEscape(r.path), r.path+"/"
	}
	query, found := "recursive=true&expand=false", false
	for range maxPages {
		var entries []treeEntry
		header, err := r.callAPI(ctx, treeURL+"?"+query, &entries)
		if err != nil {
			return err
		}
		files := filesOf(entries, commit, prefix)
		found = found || len(files) > 0
		if err := visit(files); err != nil {
			return err
		}
		link := nextLink.FindStringSubmatch(strings.Join(header.Values("Link"), ","))
		if link == nil {
			if !found {
				return fault.New(fault.NotFound, "%s has no file under %.300q at %.100q: check the path and the revision", r.repo, "/"+prefix, r.revision)
			}
			return nil
		}
		// Only the query is taken, because mirrors pass on links that name the Hub itself.
		_, next, _ := strings.Cut(link[1], "?")
		if next == "" || next == query {
			return r.notHub("a next page that leads nowhere")
		}
		query = next
	}
	return fault.New(fault.TooLarge, "the listing has more than %d pages, which is the limit: name a sub-directory", maxPages)
}

func filesOf(entries []treeEntry, commit, prefix string) []content.Blob {
	var files []content.Blob
	for _, entry := range entries {
		path, below := strings.CutPrefix(entry.Path, prefix)
		if entry.Type != "file" || !below {
			continue
		}
		if entry.LFS != nil {
			entry.OID = entry.LFS.OID // The entry's own hash is that of the LFS pointer.
		}
		files = append(files, content.Blob{Path: path, Version: commit, Size: entry.Size, Digest: digestOf(entry.OID)})
	}
	return files
}

// callAPI decodes an answer of the Hub's API.
func (r *repository) callAPI(ctx context.Context, address string, into any) (http.Header, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	resp, err := r.send(ctx, http.MethodGet, address, "")
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, r.explain(resp)
	}
	return resp.Header, source.DecodeResponse(ctx, resp.Body, maxAnswerBytes, func(body []byte) error {
		if json.Unmarshal(body, into) != nil {
			return r.notHub("something other than its API's JSON")
		}
		return nil
	})
}
