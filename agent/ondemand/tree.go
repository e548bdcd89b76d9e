package ondemand

import (
	"encoding/binary"
	"sort"
	"strings"

	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
)

// tree is an item's files and directories, in temporary files if they are many. Node ids and page numbers depend only
// on the listing. Every agent must assign the same ones, because the kernel caches node ids and the disk stores pages.
type tree struct {
	// nodes has a nodeRecord for each node, the root first. A node's id is its index plus one.
	nodes *spill.Buffer
	// data has each node's blob, and each directory's children as indexes, sorted by name.
	data  *spill.Buffer
	bytes int64
}

// nodeRecord is the part of a node that has a fixed size.
type nodeRecord struct {
	blobAt, blobLength int64
	parent             int64
	// childrenAt is -1 for a file. subdirectories is how many of the children are directories.
	childrenAt, children, subdirectories int64
	// firstPage is the number, within the entry, of a file's first page, and position the file's in the listing.
	firstPage, position int64
}

const recordSize, childSize = 8 * 8, 4

func (r *nodeRecord) fields() [8]*int64 {
	return [...]*int64{&r.blobAt, &r.blobLength, &r.parent, &r.childrenAt, &r.children, &r.subdirectories, &r.firstPage, &r.position}
}

func (r *nodeRecord) encode() []byte {
	encoded := make([]byte, 0, recordSize)
	for _, field := range r.fields() {
		encoded = binary.LittleEndian.AppendUint64(encoded, uint64(*field))
	}
	return encoded
}

type node struct {
	nodeRecord
	index int64
	name  string
	// blob is nil for a directory.
	blob *content.Blob
}

func pagesIn(size int64) int64 { return (size + pages.Size - 1) / pages.Size }

func baseName(path string) string { return path[strings.LastIndexByte(path, '/')+1:] }

// count is the number of nodes.
func (t *tree) count() int64 { return t.nodes.Size() / recordSize }

func (t *tree) node(index int64) (*node, error) {
	var record [recordSize]byte
	if _, err := t.nodes.ReadAt(record[:], index*recordSize); err != nil {
		return nil, err
	}
	n := &node{index: index}
	for i, field := range n.fields() {
		*field = int64(binary.LittleEndian.Uint64(record[8*i:]))
	}
	encoded := make([]byte, n.blobLength)
	if _, err := t.data.ReadAt(encoded, n.blobAt); err != nil {
		return nil, err
	}
	blob, _ := listing.CutBlob(encoded)
	n.name = baseName(blob.Path)
	if n.childrenAt < 0 {
		n.blob = &blob
	}
	return n, nil
}

// childAt returns a directory's child by its position.
func (t *tree) childAt(dir *node, position int64) (*node, error) {
	var index [childSize]byte
	if _, err := t.data.ReadAt(index[:], dir.childrenAt+position*childSize); err != nil {
		return nil, err
	}
	return t.node(int64(binary.LittleEndian.Uint32(index[:])))
}

// child returns nil if the directory has no such name.
func (t *tree) child(dir *node, name string) (found *node, failure error) {
	sort.Search(int(dir.children), func(position int) bool {
		child, err := t.childAt(dir, int64(position))
		if err != nil {
			failure = err
			return true
		}
		if child.name == name {
			found = child
		}
		return child.name >= name
	})
	return found, failure
}

func (t *tree) close() {
	t.nodes.Close()
	t.data.Close()
}

// paged returns a file as package download names it.
func (n *node) paged() download.File { return download.File{Blob: *n.blob, FirstPage: n.firstPage} }

// filled returns a file as package fill names it.
func (n *node) filled() fill.File { return fill.File{Blob: *n.blob, Index: int(n.position)} }
