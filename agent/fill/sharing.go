package fill

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
)

// Sharing is how a fill works with other nodes. The zero value is not at all.
type Sharing struct {
	// Peers are asked before the source. It may be nil.
	Peers download.Peers
	// Shelf gets each blob as its download starts, and keeps the packed ones.
	Shelf *Shelf
	// Fits says whether Reserve would succeed.
	Fits func(bytes int64) bool
}

// Discard removes all that earlier tries have fetched, so that the next resumes none of it.
func Discard(staging Staging, packedDir string) error {
	return errors.Join(
		os.RemoveAll(staging.DataPath()), os.RemoveAll(packedDir), remove(filepath.Join(staging.MetaDir(), receiptsName)),
		os.RemoveAll(staging.ScratchDir()), os.Mkdir(staging.ScratchDir(), 0o700),
	)
}

func (f *filler) keepsPacked() bool { return f.sharing.Shelf != nil && f.sharing.Shelf.packed != nil }

// record notes a finished blob in the receipts, and on the shelf.
func (f *filler) record(receipts *receiptWriter, blob content.Blob, result download.Result) error {
	f.sharing.Shelf.put(blob, Copy{result: result})
	return receipts.add(blob, result)
}

// settleSpool deals with the packed bytes of a layer that is unpacked. They stay for peers only while the fill has room to spare.
func (t *tree) settleSpool(layer content.Blob, result download.Result) error {
	if !t.keepsPacked() {
		t.space.release(content.WholeBlocks(layer.Size))
		return nil
	}
	t.space.addSpare(t.spoolPath(layer), content.WholeBlocks(layer.Size))
	return t.record(t.receipts, layer, result)
}
