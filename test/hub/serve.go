package hub

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Both routes capture the kind, the repository, the call, the revision and the path.
var (
	apiRoute  = regexp.MustCompile(`^/api/(?:models/|(datasets/|spaces/))([^/]+/[^/]+)/(revision|tree)/([^/]+)(?:/(.*))?$`)
	fileRoute = regexp.MustCompile(`^/(datasets/|spaces/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)$`)
)

// request is a call that admit has accepted.
type request struct {
	call, id, commit, path string
	tree                   map[string]file
	// mayRead is false if the repository is gated and the caller has not been given access.
	mayRead bool
	// refusal is the status that this caller gets for a gated file.
	refusal int
	epoch   int
}

func refuse(w http.ResponseWriter, status int, code string) {
	w.Header().Set("X-Error-Code", code)
	w.WriteHeader(status)
}

// admit checks a request. If it refuses the request, it writes the response itself and returns nil.
func (h *Hub) admit(w http.ResponseWriter, r *http.Request) *request {
	h.mu.Lock()
	defer h.mu.Unlock()
	parts := apiRoute.FindStringSubmatch(r.URL.EscapedPath())
	if parts != nil {
		h.counts.API++
	} else if parts = fileRoute.FindStringSubmatch(r.URL.EscapedPath()); parts != nil {
		h.counts.Resolve++
	} else {
		http.NotFound(w, r)
		return nil
	}
	revision, _ := url.PathUnescape(parts[4])
	filePath, _ := url.PathUnescape(parts[5])
	token, repo := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "), h.repos[parts[1]+parts[2]]
	hidden := repo == nil || repo.access.Private && token != repo.access.Token
	switch {
	case h.limitedBy > 0:
		w.Header().Set("RateLimit", fmt.Sprintf(`"api";r=0;t=%.0f`, h.limitedBy.Seconds()))
		w.WriteHeader(http.StatusTooManyRequests)
	case hidden && !h.tokens[token]:
		w.WriteHeader(http.StatusUnauthorized)
	case hidden:
		refuse(w, http.StatusNotFound, "RepoNotFound")
	case repo.refs[revision] == "":
		refuse(w, http.StatusNotFound, "RevisionNotFound")
	default:
		req := &request{
			call: parts[3], id: parts[2], commit: repo.refs[revision], path: filePath,
			epoch: h.epoch, refusal: http.StatusUnauthorized,
		}
		req.tree, req.mayRead = repo.commits[req.commit], !repo.access.Gated || token == repo.access.Token
		if h.tokens[token] {
			req.refusal = http.StatusForbidden
		}
		return req
	}
	return nil
}

func (h *Hub) serveHub(w http.ResponseWriter, r *http.Request) {
	switch req := h.admit(w, r); {
	case req == nil:
	case req.call == "revision":
		_ = json.NewEncoder(w).Encode(map[string]string{"id": req.id, "sha": req.commit})
	case req.call == "tree":
		h.serveTree(w, r, req)
	default:
		h.serveFile(w, r, req)
	}
}

func (h *Hub) serveTree(w http.ResponseWriter, r *http.Request, req *request) {
	prefix := strings.TrimPrefix(req.path+"/", "/")
	below := map[string]bool{}
	for name := range req.tree {
		for ; name != "." && strings.HasPrefix(name, prefix); name = path.Dir(name) {
			below[name] = true
		}
	}
	if len(below) == 0 {
		refuse(w, http.StatusNotFound, "EntryNotFound")
		return
	}
	names, query := slices.Sorted(maps.Keys(below)), r.URL.Query()
	start, _ := slices.BinarySearch(names, query.Get("cursor"))
	names = names[start:]
	if len(names) > h.pageSize {
		query.Set("cursor", names[h.pageSize])
		w.Header().Set("Link", fmt.Sprintf(`<http://%s%s?%s>; rel="next"`, r.Host, r.URL.EscapedPath(), query.Encode()))
		names = names[:h.pageSize]
	}
	var page []map[string]any
	for _, name := range names {
		f, isFile := req.tree[name]
		entry := map[string]any{"type": "file", "path": name, "size": len(f.data), "oid": f.hash}
		switch {
		case !isFile:
			entry["type"], entry["oid"] = "directory", blobID([]byte(name))
		case f.large():
			lfs := map[string]any{"oid": f.hash, "size": len(f.data), "pointerSize": 130}
			if !req.mayRead {
				lfs["oid"] = strings.Repeat("*", 64)
			}
			entry["oid"], entry["lfs"] = blobID([]byte(f.hash)), lfs
		}
		page = append(page, entry)
	}
	_ = json.NewEncoder(w).Encode(page)
}

func (h *Hub) serveFile(w http.ResponseWriter, r *http.Request, req *request) {
	f, exists := req.tree[req.path]
	w.Header().Set("X-Repo-Commit", req.commit)
	switch {
	case !req.mayRead && req.path != "README.md":
		refuse(w, req.refusal, "GatedRepo")
	case !exists:
		refuse(w, http.StatusNotFound, "EntryNotFound")
	case f.large():
		w.Header().Set("X-Linked-Etag", strconv.Quote(f.hash))
		w.Header().Set("X-Linked-Size", strconv.Itoa(len(f.data)))
		// A link that was asked for with a Range is signed for that range alone.
		signed := url.Values{"Commit": {req.commit}, "Signature": {strconv.Itoa(req.epoch)}, "Range": {r.Header.Get("Range")}}
		http.Redirect(w, r, h.cdnURL+"/"+f.hash+"?"+signed.Encode(), http.StatusFound)
	default:
		w.Header().Set("ETag", strconv.Quote(f.hash))
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(f.data))
	}
}

func (h *Hub) serveCDN(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	h.counts.CDN++
	if r.Header.Get("Authorization") != "" {
		h.counts.TokensAtCDN++
	}
	data, signature := h.lfs[path.Base(r.URL.Path)], strconv.Itoa(h.epoch)
	h.mu.Unlock()
	signedRange := r.URL.Query().Get("Range")
	if data == nil || r.URL.Query().Get("Signature") != signature || signedRange != "" && signedRange != r.Header.Get("Range") {
		w.WriteHeader(http.StatusForbidden)
		return
	}
	// The official client mistakes this CDN for the Hub, since only their ports differ, and expects the commit here
	// too.
	if strings.Contains(r.UserAgent(), "hf_hub") {
		w.Header().Set("X-Repo-Commit", r.URL.Query().Get("Commit"))
	}
	// Like a Xet hash, this looks like a SHA-256 and is not the file's.
	w.Header().Set("ETag", fmt.Sprintf(`"%x"`, sha256.Sum256([]byte(r.URL.Path))))
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
}
