package store

import (
	"cmp"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
)

// The names on a disk. See docs/disk-format.md.
const (
	formatVersion = 1
	rootName      = "store-v1"
	// newerRoots matches the names that later versions will have.
	newerRoots = "store-v[2-9]*"

	entriesDir = "entries"
	stagingDir = "staging"
	packedDir  = "packed"
	trashDir   = "trash"
	holdsDir   = "holds"
	viewsDir   = "views"

	footprintFile = "footprint.json"
	// withheldFile is the footprint's name while its entry is known to be damaged.
	withheldFile  = "footprint.withheld"
	retentionFile = "retention"
	dataName      = "data"
	metaDir       = "meta"
	scratchDir    = "scratch"
	pagesDir      = "pages"
	recordSuffix  = ".json"

	// ManifestFile is the name of an entry's manifest in its MetaDir.
	ManifestFile = "manifest.jsonl"
)

var (
	topDirs = []string{entriesDir, stagingDir, packedDir, trashDir, holdsDir, viewsDir}

	keyPattern   = regexp.MustCompile(`^[0-9a-f]{32}$`)
	namePattern  = regexp.MustCompile(`^[0-9a-f]{32}-[0-9a-f]{16}$`)
	noncePattern = regexp.MustCompile(`^[0-9a-f]{16}$`)

	errNewerFormat = errors.New("written by a newer jobcache")
)

func newNonce() string {
	var random [8]byte
	_, _ = rand.Read(random[:])
	return hex.EncodeToString(random[:])
}

// newName names one copy of an entry. No name is used twice, so a copy can be deleted while the next is written.
func newName(key content.Key) string { return string(key) + "-" + newNonce() }

// keyOfName returns "" for a name that newName cannot have made.
func keyOfName(name string) content.Key {
	if !namePattern.MatchString(name) {
		return ""
	}
	return content.Key(name[:32])
}

// holdName stands for a hold's id, which may be any text, in paths.
func holdName(id string) string { return string(content.KeyOf("hold", id)) }

// footprint says what a committed entry is. Only AddManifest changes it.
type footprint struct {
	Version int           `json:"version"`
	Entry   content.Entry `json:"entry"`
	// Size is that of the bytes as published.
	Size   int64  `json:"size"`
	Digest string `json:"digest,omitempty"`
	// TreeBytes is the blocks of all but the footprint itself, and TreeInodes their inodes, or 0 if those are unknown.
	TreeBytes     int64         `json:"treeBytes"`
	TreeInodes    int64         `json:"treeInodes,omitempty"`
	Fingerprint   string        `json:"fingerprint"`
	FetchedBytes  int64         `json:"fetchedBytes"`
	FetchDuration time.Duration `json:"fetchDuration"`
	ReadyTime     time.Time     `json:"readyTime"`
	FromPeers     bool          `json:"fromPeers,omitempty"`
	// ManifestDigest is empty for an entry with no manifest.
	ManifestDigest string `json:"manifestDigest,omitempty"`
	Warning        string `json:"warning,omitempty"`
	// Tenant is the namespace that the entry counted for when it was committed.
	Tenant string `json:"tenant,omitempty"`
}

// setTree records what a walk of the entry has found.
func (f *footprint) setTree(found tree) {
	f.TreeBytes, f.TreeInodes, f.Fingerprint = found.size.Bytes, found.size.Inodes, found.fingerprint
}

// diskSize returns the room of the entry without its pages, given the footprint's own file.
func (f *footprint) diskSize(file fs.FileInfo) room.Space {
	return room.Space{Bytes: f.TreeBytes + file.Sys().(*syscall.Stat_t).Blocks*512, Inodes: f.TreeInodes + 1}
}

// write stores the footprint at path, and returns its diskSize.
func (f *footprint) write(path string) (room.Space, error) {
	err := writeJSON(path, f)
	info, statErr := os.Lstat(path)
	if err := cmp.Or(err, statErr); err != nil {
		return room.Space{}, err
	}
	return f.diskSize(info), nil
}

func decodeFootprint(data []byte) (footprint, error) {
	var f footprint
	if err := decode(data, &f, &f.Version); err != nil {
		return footprint{}, err
	}
	if f.Size < 0 || f.TreeBytes != bounded(f.TreeBytes) || f.TreeInodes != bounded(f.TreeInodes) || f.Fingerprint == "" {
		return footprint{}, errors.New("the footprint lacks a size or a fingerprint")
	}
	return f, checkEntry(f.Entry)
}

// record is a granted hold as it is stored.
type record struct {
	Version int `json:"version"`
	// Serial grows with each rewrite. Of the copies on several disks, the highest counts.
	Serial int64 `json:"serial"`
	Hold   Hold  `json:"hold"`
	// View is the name of the current view among the hold's.
	View string `json:"view"`
	// Entries are in the order of the revision's items.
	Entries []recordedEntry `json:"entries"`
	// Pinned names every entry directory that a pod may have mounted, damaged ones included.
	Pinned []string `json:"pinned"`
}

type recordedEntry struct {
	Name string `json:"name"`
	Hit  bool   `json:"hit,omitempty"`
}

func decodeRecord(data []byte) (*record, error) {
	var r record
	if err := decode(data, &r, &r.Version); err != nil {
		return nil, err
	}
	if !noncePattern.MatchString(r.View) || len(r.Entries) != len(r.Hold.Revision.Items) {
		return nil, errors.New("the hold record lacks a view or an entry")
	}
	for _, name := range r.Pinned {
		if !namePattern.MatchString(name) {
			return nil, fmt.Errorf("the hold record pins %q, which is no entry's name", name)
		}
	}
	for _, e := range r.Entries {
		if !slices.Contains(r.Pinned, e.Name) {
			return nil, fmt.Errorf("the hold record does not pin its entry %q", e.Name)
		}
	}
	return &r, checkHold(r.Hold)
}

func writeJSON(path string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}

// decode looks at the version before any error, since a newer format may give a field another type.
func decode(data []byte, into any, version *int) error {
	err := json.Unmarshal(data, into)
	switch {
	case *version > formatVersion:
		return fmt.Errorf("format version %d: %w", *version, errNewerFormat)
	case err == nil && *version != formatVersion:
		return fmt.Errorf("format version %d is unknown", *version)
	}
	return err
}

func checkEntry(e content.Entry) error {
	if !keyPattern.MatchString(string(e.Key)) {
		return fmt.Errorf("the key %q is not 32 hex digits", e.Key)
	}
	if e.Kind != content.File && e.Kind != content.Directory && e.Kind != content.Archive {
		return fmt.Errorf("the kind %q is unknown", e.Kind)
	}
	return nil
}

func checkHold(h Hold) error {
	if h.ID == "" || !utf8.ValidString(h.ID) {
		return fmt.Errorf("the hold's id %q is empty or not UTF-8", h.ID)
	}
	for _, item := range h.Revision.Items {
		if err := checkEntry(item.Entry); err != nil {
			return fmt.Errorf("item %q: %w", item.Name, err)
		}
	}
	return nil
}
