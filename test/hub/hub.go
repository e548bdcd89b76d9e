// Package hub is a small Hugging Face Hub. It is for tests that cannot reach the real Hub, or that need behaviour which
// they cannot trigger there.
package hub

import (
	"cmp"
	"crypto/sha1"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/http"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// LargeFile is the size from which a file is in LFS, and so served by the CDN.
const LargeFile = 64 << 10

// Options says how to run the Hub.
type Options struct {
	// Host is the IP address to listen on, at free ports. The default is 127.0.0.1.
	Host string
	// PageSize is the number of entries in a page of a listing. The default is 1,000.
	PageSize int
	// BeforeCDN, if set, is given the CDN's URL, and returns that of a proxy which clients are to use.
	BeforeCDN func(url string) string
}

// Access says who may read a repository. The zero value lets anyone.
type Access struct {
	// Gated lets anyone list it and read its README.md, and Private hides it.
	Gated, Private bool
	// Token may read the repository even if it is gated or private.
	Token string
}

// Counts has the numbers of requests so far.
type Counts struct {
	API, Resolve, CDN int
	// TokensAtCDN counts requests that brought an Authorization header to the CDN, which is another origin.
	TokensAtCDN int
}

type file struct {
	data []byte
	// hash is the SHA-256 of a large file, and the git blob id of any other.
	hash string
}

func (f file) large() bool { return len(f.data) >= LargeFile }

type repository struct {
	access Access
	// refs maps branches, and commits too, to commits.
	refs    map[string]string
	commits map[string]map[string]file
}

// Hub is a running Hub and its CDN. A repository's id is owner/name for a model, and has the prefix datasets/ or
// spaces/ otherwise.
type Hub struct {
	// URL is the value for HF_ENDPOINT.
	URL string

	cdnURL   string
	pageSize int

	mu     sync.Mutex
	repos  map[string]*repository
	tokens map[string]bool
	lfs    map[string][]byte
	counts Counts
	// epoch is the signature that a CDN link must have to be valid.
	epoch     int
	limitedBy time.Duration
}

// Start serves plain HTTP until the test ends.
func Start(t testing.TB, options Options) *Hub {
	t.Helper()
	h := &Hub{
		pageSize: cmp.Or(options.PageSize, 1000),
		repos:    map[string]*repository{}, tokens: map[string]bool{}, lfs: map[string][]byte{},
	}
	h.cdnURL = listen(t, options.Host, h.serveCDN)
	if options.BeforeCDN != nil {
		h.cdnURL = options.BeforeCDN(h.cdnURL)
	}
	h.URL = listen(t, options.Host, h.serveHub)
	return h
}

func listen(t testing.TB, host string, handler http.HandlerFunc) string {
	t.Helper()
	listener, err := net.Listen("tcp", net.JoinHostPort(cmp.Or(host, "127.0.0.1"), "0"))
	require.NoError(t, err)
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return "http://" + listener.Addr().String()
}

// Secret is the data of a Secret that names this Hub, with token unless that is empty.
func (h *Hub) Secret(token string) map[string][]byte {
	secret := map[string][]byte{"HF_ENDPOINT": []byte(h.URL)}
	if token != "" {
		secret["HF_TOKEN"] = []byte(token)
	}
	return secret
}

func (h *Hub) repo(id string) *repository {
	if h.repos[id] == nil {
		h.repos[id] = &repository{refs: map[string]string{}, commits: map[string]map[string]file{}}
	}
	return h.repos[id]
}

// Commit writes files to a branch, deletes the paths in remove, and returns the commit. It creates what is missing.
func (h *Hub) Commit(id, branch string, files map[string][]byte, remove ...string) string {
	h.mu.Lock()
	defer h.mu.Unlock()
	repo, tree := h.repo(id), map[string]file{}
	maps.Copy(tree, repo.commits[repo.refs[branch]])
	for path, data := range files {
		added := file{data: data}
		if added.large() {
			added.hash = fmt.Sprintf("%x", sha256.Sum256(data))
			h.lfs[added.hash] = data
		} else {
			added.hash = blobID(data)
		}
		tree[path] = added
	}
	for _, path := range remove {
		delete(tree, path)
	}
	commit := blobID(fmt.Append(nil, id, len(repo.commits)))
	repo.commits[commit], repo.refs[commit], repo.refs[branch] = tree, commit, commit
	return commit
}

// Squash replaces a repository's history by one commit with a branch's files, and returns that commit.
func (h *Hub) Squash(id, branch string) string {
	commit := h.Commit(id, branch, nil)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.repo(id).refs = map[string]string{branch: commit, commit: commit}
	return commit
}

// CommitDir commits a local directory's files to main, following links to files. It holds them in memory.
func (h *Hub) CommitDir(t testing.TB, id, dir string) string {
	t.Helper()
	files, root := map[string][]byte{}, os.DirFS(dir)
	require.NoError(t, fs.WalkDir(root, ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[path], err = fs.ReadFile(root, path)
		}
		return err
	}))
	return h.Commit(id, "main", files)
}

func blobID(data []byte) string {
	return fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(data), data)))
}

// Restrict sets who may read a repository. Its token stays a valid login from then on.
func (h *Hub) Restrict(id string, access Access) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.repo(id).access = access
	h.tokens[access.Token] = access.Token != ""
}

// ExpireLinks makes the CDN refuse every link given out so far.
func (h *Hub) ExpireLinks() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.epoch++
}

// Limit makes the Hub, but not its CDN, answer 429 and ask clients to wait that long. A wait of 0 removes the limit.
func (h *Hub) Limit(wait time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.limitedBy = wait
}

// Counts returns the requests so far.
func (h *Hub) Counts() Counts {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.counts
}
