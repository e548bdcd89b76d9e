package fill

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
	"github.com/jobcache/jobcache/internal/spill"
)

// packedPrefix begins the name of a blob that is unpacked. No path in a directory begins so.
const packedPrefix = "/"

// NameOf is what nodes call a blob among those of its entry.
func NameOf(kind content.Kind, blob content.Blob) string {
	switch {
	case kind == content.File:
		return ""
	case kind == content.Archive || blob.Unpack:
		return packedPrefix + blobKey(blob)
	}
	return blob.Path
}

// Shelf is an entry's blobs as published, for other nodes to read during the fill and after it. It is safe for concurrent use.
// It keeps directories open, which follow the commit's renames, and no file of the entry, so that an eviction frees the disk at once.
type Shelf struct {
	kind content.Kind
	// home holds the data under dataName. packed is nil if there is no such directory.
	home, packed *os.Root
	dataName     string

	mu sync.Mutex
	// running has the downloads under way, and finished the size and piece hashes of the others.
	running  map[nameHash]*download.Download
	finished *spill.Map
	// large has the finished blobs whose hashes are too many to read from the disk for each piece.
	large      map[nameHash]download.Result
	largeBytes int
	awaited    map[nameHash]chan struct{}
	sealed     bool
}

// maxSpilledPieces are those of a blob of 4 GiB.
const maxSpilledPieces = 1024

// nameHash keeps a million long paths small.
type nameHash [16]byte

func hashName(name string) nameHash {
	sum := sha256.Sum256([]byte(name))
	return nameHash(sum[:])
}

// Copy is a node's copy of one blob: a download under way, or its result.
type Copy struct {
	running *download.Download
	result  download.Result
}

// Piece is download.Download's.
func (c Copy) Piece(index int) (download.Progress, <-chan struct{}, bool) {
	if c.running != nil {
		return c.running.Piece(index)
	}
	progress, ok := c.result.Piece(index)
	return progress, nil, ok
}

// Summary is download.Download's.
func (c Copy) Summary() (*download.Summary, <-chan struct{}) {
	if c.running != nil {
		return c.running.Summary()
	}
	return new(c.result.Summary()), nil
}

// NewShelf returns an empty shelf for a fill, which is to keep its archives as published in packedDir.
func NewShelf(kind content.Kind, dataPath, packedDir string) (*Shelf, error) {
	if kind != content.File {
		if err := os.MkdirAll(packedDir, 0o700); err != nil {
			return nil, err
		}
	}
	return openShelf(kind, dataPath, packedDir)
}

// LoadShelf returns the shelf of a whole entry. packedDir may be empty, or gone.
func LoadShelf(kind content.Kind, dataPath, metaDir, packedDir string) (*Shelf, error) {
	s, err := openShelf(kind, dataPath, packedDir)
	if err != nil {
		return nil, err
	}
	for blob := range readReceipts(filepath.Join(metaDir, receiptsName)) {
		s.put(blob.Blob, Copy{result: download.Result{Size: blob.Size, Pieces: blob.Pieces}})
	}
	s.Seal()
	return s, nil
}

func openShelf(kind content.Kind, dataPath, packedDir string) (*Shelf, error) {
	home, err := os.OpenRoot(filepath.Dir(dataPath))
	if err != nil {
		return nil, err
	}
	packed, _ := os.OpenRoot(packedDir) // Then the packed blobs are not to be had.
	return &Shelf{
		kind: kind, home: home, packed: packed, dataName: filepath.Base(dataPath),
		finished: spill.Unnamed(filepath.Dir(dataPath)).NewMap(),
		large:    map[nameHash]download.Result{},
		running:  map[nameHash]*download.Download{}, awaited: map[nameHash]chan struct{}{},
	}, nil
}

// put takes a nil shelf too. A Copy with a negative size says that the blob will not come.
func (s *Shelf) put(blob content.Blob, c Copy) {
	if s == nil {
		return
	}
	name := hashName(NameOf(s.kind, blob))
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case c.running != nil:
		s.running[name] = c.running
	case len(c.result.Pieces) > maxSpilledPieces:
		delete(s.running, name)
		s.large[name] = c.result
		s.largeBytes += len(c.result.Pieces) * len(download.Hash{})
	default:
		delete(s.running, name)
		if s.finished.Put(string(name[:]), appendResult(nil, c.result)) != nil {
			s.sealLocked() // Peers must not wait for a blob that was not noted. They have the source.
		}
	}
	if arrived := s.awaited[name]; arrived != nil {
		close(arrived)
		delete(s.awaited, name)
	}
}

func appendResult(data []byte, result download.Result) []byte {
	data = binary.AppendVarint(data, result.Size)
	for _, hash := range result.Pieces {
		data = append(data, hash[:]...)
	}
	return data
}

func decodeResult(data []byte) download.Result {
	size, length := binary.Varint(data)
	result := download.Result{Size: size}
	for hash := range slices.Chunk(data[length:], len(download.Hash{})) {
		result.Pieces = append(result.Pieces, download.Hash(hash))
	}
	return result
}

// Memory is about how many bytes of memory its finished blobs take.
func (s *Shelf) Memory() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.finished.Memory() + s.largeBytes
}

// maxAwaited is far more than peers ask for at once. It bounds what names that never come can cost.
const maxAwaited = 1 << 16

// Find returns a blob's copy. If there is none yet, it returns a channel to wait for; if there will be none, neither.
func (s *Shelf) Find(name string) (*Copy, <-chan struct{}) {
	hash := hashName(name)
	s.mu.Lock()
	defer s.mu.Unlock()
	if running := s.running[hash]; running != nil {
		return &Copy{running: running}, nil
	}
	if result, found := s.large[hash]; found {
		return &Copy{result: result}, nil
	}
	encoded, found, err := s.finished.Get(string(hash[:]))
	if found {
		if result := decodeResult(encoded); result.Size >= 0 {
			return &Copy{result: result}, nil
		}
	}
	switch {
	case found || err != nil || s.sealed || len(s.awaited) >= maxAwaited:
		return nil, nil
	case s.awaited[hash] == nil:
		s.awaited[hash] = make(chan struct{})
	}
	return nil, s.awaited[hash]
}

// Open opens the file of a blob that Find has found.
func (s *Shelf) Open(name string) (*os.File, error) {
	key, isPacked := strings.CutPrefix(name, packedPrefix)
	switch {
	case !isPacked:
		return s.home.Open(filepath.Join(s.dataName, name))
	case s.packed == nil:
		return nil, fs.ErrNotExist
	}
	return s.packed.Open(key)
}

// Seal says that no more blobs will come.
func (s *Shelf) Seal() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sealLocked()
}

func (s *Shelf) sealLocked() {
	s.sealed = true
	for _, arrived := range s.awaited {
		close(arrived)
	}
	s.awaited = nil
}

// Close seals the shelf, and makes Open fail.
func (s *Shelf) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sealLocked()
	s.finished.Close()
	if s.packed != nil {
		return errors.Join(s.home.Close(), s.packed.Close())
	}
	return s.home.Close()
}
