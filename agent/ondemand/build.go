package ondemand

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
)

// treeBuilder numbers nodes in the order in which the listing first names them.
type treeBuilder struct {
	*tree
	// open has the directories that the last file is in, the root first.
	open         []*openDirectory
	pages, files int64
	encoded      []byte
}

// openDirectory is one that may get more children.
type openDirectory struct {
	nodeRecord
	index int64
	// prefix is empty, or ends in a slash.
	prefix string
	// sorted has the children's indexes, and greatest is the last one's name.
	sorted   []uint32
	greatest string
}

// newTree returns a tree that the caller closes.
func newTree(dir *spill.Dir, blobs listing.Blobs, isDir bool) (*tree, error) {
	b := &treeBuilder{tree: &tree{nodes: dir.NewBuffer(), data: dir.NewBuffer()}}
	build := b.buildFile
	if isDir {
		build = b.buildDirectory
	}
	if err := errors.Join(build(blobs), b.nodes.Trim(), b.data.Trim()); err != nil {
		b.close()
		return nil, err
	}
	return b.tree, nil
}

func (b *treeBuilder) buildFile(listed listing.Blobs) error {
	blobs, err := listing.Collect(listed)
	if err != nil {
		return err
	}
	if len(blobs) != 1 {
		return fmt.Errorf("the listing of a file has %d blobs", len(blobs))
	}
	return b.addFile(blobs[0])
}

func (b *treeBuilder) buildDirectory(blobs listing.Blobs) error {
	if err := b.addDirectory(""); err != nil {
		return err
	}
	var previous string
	for blob, err := range blobs {
		if err != nil {
			return err
		}
		for !strings.HasPrefix(blob.Path, b.open[len(b.open)-1].prefix) {
			if err := b.endDirectory(); err != nil {
				return err
			}
		}
		for parent := range listing.NewParents(previous, blob.Path) {
			if err := b.addDirectory(parent); err != nil {
				return err
			}
		}
		if err := b.addFile(blob); err != nil {
			return err
		}
		previous = blob.Path
	}
	for len(b.open) > 0 {
		if err := b.endDirectory(); err != nil {
			return err
		}
	}
	return nil
}

func (b *treeBuilder) addFile(blob content.Blob) error {
	record := nodeRecord{childrenAt: -1, firstPage: b.pages, position: b.files}
	b.files++
	b.pages += pagesIn(blob.Size)
	b.bytes += blob.Size
	return b.add(&record, blob)
}

func (b *treeBuilder) addDirectory(path string) error {
	dir := &openDirectory{index: b.count()}
	if path != "" {
		dir.prefix = path + "/"
		b.open[len(b.open)-1].subdirectories++
	}
	err := b.add(&dir.nodeRecord, content.Blob{Path: baseName(path)})
	b.open = append(b.open, dir)
	return err
}

// add writes a node, as a child of the innermost open directory.
func (b *treeBuilder) add(record *nodeRecord, blob content.Blob) error {
	if len(b.open) > 0 {
		parent := b.open[len(b.open)-1]
		record.parent = parent.index
		if err := b.insertChild(parent, baseName(blob.Path)); err != nil {
			return err
		}
	}
	b.encoded = listing.AppendBlob(b.encoded[:0], blob)
	record.blobAt, record.blobLength = b.data.Size(), int64(len(b.encoded))
	if _, err := b.data.Write(b.encoded); err != nil {
		return err
	}
	_, err := b.nodes.Write(record.encode())
	return err
}

// insertChild gives the next node its place. That is nearly always the last, but "a/b" is listed after "a.txt".
func (b *treeBuilder) insertChild(dir *openDirectory, name string) (failure error) {
	at := len(dir.sorted)
	if name >= dir.greatest {
		dir.greatest = name
	} else {
		at, _ = slices.BinarySearchFunc(dir.sorted, name, func(index uint32, name string) int {
			sibling, err := b.node(int64(index))
			if err != nil {
				failure = err
				return 0
			}
			return strings.Compare(sibling.name, name)
		})
	}
	dir.sorted = slices.Insert(dir.sorted, at, uint32(b.count()))
	return failure
}

func (b *treeBuilder) endDirectory() error {
	dir := b.open[len(b.open)-1]
	b.open = b.open[:len(b.open)-1]
	dir.childrenAt, dir.children = b.data.Size(), int64(len(dir.sorted))
	for _, index := range dir.sorted {
		if _, err := b.data.Write(binary.LittleEndian.AppendUint32(b.encoded[:0], index)); err != nil {
			return err
		}
	}
	return b.nodes.Overwrite(dir.encode(), dir.index*recordSize)
}
