package fill

import (
	"context"
	"encoding/binary"
	"iter"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
)

// listed is what the listing has at a path. The zero value is nothing.
type listed struct {
	isFile, isDir bool
	// index and blob are a file's.
	index int
	blob  content.Blob
}

// find looks a path up in the listing.
func (t *tree) find(ctx context.Context, path string) (listed, error) {
	if t.byPath == nil {
		if err := t.buildIndex(ctx); err != nil {
			return listed{}, err
		}
	}
	value, found, err := t.byPath.Get(path)
	if len(value) == 0 {
		return listed{isDir: found}, err
	}
	index, length := binary.Uvarint(value)
	file, _ := listing.CutBlob(value[length:])
	file.Path = path
	return listed{isFile: true, index: int(index), blob: file}, nil
}

// buildIndex maps a file's path to its index and its blob, and a directory's to no bytes.
func (t *tree) buildIndex(ctx context.Context) error {
	t.byPath = spill.Unnamed(t.staging.ScratchDir()).NewMap()
	var value []byte
	return t.eachFile(ctx, func(index int, file content.Blob, newParents iter.Seq[string]) error {
		for dir := range newParents {
			if err := t.byPath.Put(dir, nil); err != nil {
				return err
			}
		}
		path := file.Path
		file.Path = ""
		value = listing.AppendBlob(binary.AppendUvarint(value[:0], uint64(index)), file)
		return t.byPath.Put(path, value)
	})
}

func (t *tree) dropIndex() {
	if t.byPath != nil {
		t.byPath.Close()
		t.byPath = nil
	}
}
