// Package manifest lists an entry's files with the hashes of their pieces. A node checks its disk against the manifest,
// and checks what it takes from peers. Nodes that have the same bytes write the same manifest, so one digest stands for it.
package manifest

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"iter"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/spill"
)

// File is the manifest's name in an entry's meta directory. It is JSON lines: a header, and then each Member.
const File = store.ManifestFile

// Type says what a Member is.
type Type string

// The types of member.
const (
	Regular   Type = "file"
	Directory Type = "directory"
	Symlink   Type = "symlink"
	HardLink  Type = "hardlink"
	// Packed is an archive as it was published. It is no part of the entry's data.
	Packed Type = "packed"
)

// Member is one line of a manifest. Packed members come first, and then the tree, each directory in the order of its names.
type Member struct {
	Type Type `json:"type"`
	// Path is relative to the entry's data, and empty for that itself. For a file it is also the blob's name.
	Path   Path        `json:"path,omitempty"`
	Size   int64       `json:"size,omitempty"`
	Pieces []blob.Hash `json:"pieces,omitempty"`
	// Target is a symbolic link's text, or the earlier member that a hard link is.
	Target Path `json:"target,omitempty"`
	// ModTime is in Unix seconds. Only a file from an archive has one.
	ModTime *int64 `json:"modTime,omitempty"`
}

// Hashes returns the member's.
func (m Member) Hashes() blob.Hashes { return blob.Hashes{Size: m.Size, Pieces: m.Pieces} }

// Path is percent-encoded as text, since a name in a tar need not be UTF-8.
type Path string

// MarshalText implements encoding.TextMarshaler.
func (p Path) MarshalText() ([]byte, error) {
	return []byte((&url.URL{Path: string(p)}).EscapedPath()), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Path) UnmarshalText(text []byte) error {
	path, err := url.PathUnescape(string(text))
	*p = Path(path)
	return err
}

// Read yields the members of the manifest in metaDir, and ends after an error.
func Read(metaDir string) iter.Seq2[Member, error] {
	return readLines[Member](filepath.Join(metaDir, File))
}

// save writes a manifest to path in one step, and returns its digest.
func save(path string, write func(io.Writer) error) (digest string, err error) {
	draft, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return "", err
	}
	hash := sha256.New()
	buffer := bufio.NewWriter(io.MultiWriter(draft, hash))
	if err := errors.Join(write(buffer), buffer.Flush(), draft.Close()); err != nil {
		return "", errors.Join(err, os.Remove(draft.Name()))
	}
	return digestOf(hash), os.Rename(draft.Name(), path)
}

func digestOf(hash hash.Hash) string { return fmt.Sprintf("sha256:%x", hash.Sum(nil)) }

// Write makes the manifest of an entry's data at path, and returns its digest.
// A blob has the hashes that were recorded when it was fetched.
func Write(ctx context.Context, path string, tree Tree, kind content.Kind, metaDir string) (string, error) {
	recorded := blob.NewIndex(filepath.Dir(path))
	defer recorded.Close()
	var packed []Member
	for record := range ReadRecords(filepath.Join(metaDir, RecordsFile)) {
		name := blob.Name(kind, record.Blob)
		if strings.HasPrefix(name, blob.PackedPrefix) {
			packed = append(packed, Member{Type: Packed, Path: Path(name), Size: record.Size, Pieces: record.Pieces})
		} else if err := recorded.Finish(name, record.Hashes()); err != nil {
			return "", err
		}
	}
	recorded.Seal()
	slices.SortFunc(packed, func(a, b Member) int { return cmp.Compare(a.Path, b.Path) })
	return save(path, func(w io.Writer) error {
		lines := json.NewEncoder(w)
		_ = lines.Encode(currentHeader) // The buffer keeps an error for save.
		for _, member := range packed {
			_ = lines.Encode(member)
		}
		linked := spill.Unnamed(filepath.Dir(path)).NewMap()
		defer linked.Close()
		return tree.walk(ctx, func(f found) error {
			member, err := tree.describe(ctx, f, recorded, linked)
			return errors.Join(err, lines.Encode(member))
		})
	})
}

// Load returns the pieces of each blob that the manifest in metaDir lists. The caller closes the index.
func Load(metaDir string) (*blob.Index, error) {
	index := blob.NewIndex(metaDir)
	defer index.Seal()
	for member, err := range Read(metaDir) {
		// Another node may have written it, and the sizes decide how much room a copy reserves.
		if err == nil && (member.Size < 0 || blob.PieceCount(member.Size) != len(member.Pieces)) {
			err = fmt.Errorf("%w: %.300q has a wrong size", ErrMismatch, member.Path)
		}
		if err == nil && (member.Type == Regular || member.Type == Packed) {
			err = index.Finish(string(member.Path), member.Hashes())
		}
		if err != nil {
			index.Close()
			return nil, err
		}
	}
	return index, nil
}

// Receive saves a peer's manifest in metaDir. It returns ErrMismatch if that does not have the digest.
func Receive(metaDir string, from io.Reader, digest string) error {
	path := filepath.Join(metaDir, File)
	got, err := save(path, func(w io.Writer) error {
		_, err := io.Copy(w, from)
		return err
	})
	if err == nil && got != digest {
		return errors.Join(ErrMismatch, os.Remove(path))
	}
	return err
}
