// Package fill turns an entry's blobs into its data: a file, an unpacked archive or a directory.
package fill

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

// Staging is where an entry is made. Its methods are called from several goroutines, but only one reserves at a time.
type Staging interface {
	// DataPath is where the file, or the directory, goes. It may hold the remains of an earlier try, also of a dead process.
	DataPath() string
	// ScratchDir exists. It is kept between tries, and dropped at commit.
	ScratchDir() string
	// MetaDir exists, and is kept with the entry.
	MetaDir() string
	// Reserve says that this fill will take bytes of disk in all (data, scratch and meta). Only growth counts,
	// and the entry's Size is reserved already. Errors are fault.NoSpace or fault.TooLarge.
	Reserve(bytes int64) error
	// ReserveInodes is Reserve for the number of files, directories and links. A few are reserved already.
	ReserveInodes(inodes int64) error
	// MustPause reports whether other downloads need the network more, for now.
	MustPause() bool
	// Fetched reports bytes just received from the source.
	Fetched(bytes int64)
	// Predecessor is an earlier version of this directory on the same disk, safe from eviction until the fill ends.
	Predecessor() (dataPath, metaDir string, ok bool)
}

// Run fills staging, going on from what an earlier try left, and flushes nothing. It returns the size
// and a digest of the bytes as published, which are equal on every node, and zero for a directory.
func Run(ctx context.Context, staging Staging, entry content.Entry, blobs listing.Blobs, from source.Opener, sharing Sharing) (download.Summary, error) {
	return newFiller(staging, entry, from, sharing).run(ctx, blobs, download.DefaultTimings())
}

// filler is one try at one entry.
type filler struct {
	staging Staging
	entry   content.Entry
	from    source.Opener
	gate    *download.Gate
	space   *ledger
	sharing Sharing
}

func newFiller(staging Staging, entry content.Entry, from source.Opener, sharing Sharing) *filler {
	return &filler{staging: staging, entry: entry, from: from, space: &ledger{staging: staging, fits: sharing.Fits}, sharing: sharing}
}

func (f *filler) run(ctx context.Context, listed listing.Blobs, timings download.Timings) (summary download.Summary, err error) {
	staging, entry := f.staging, f.entry
	if entry.Kind == content.Directory {
		f.gate = download.NewGate(directoryConnections, timings)
		f.gate.PauseWhile(staging.MustPause)
		return summary, f.directory(ctx, listed)
	}
	blobs, err := listing.Collect(listed)
	if err != nil {
		return summary, err
	}
	if len(blobs) != 1 {
		return summary, fmt.Errorf("an entry of kind %q has %d blobs, not one", entry.Kind, len(blobs))
	}
	f.gate = download.NewGate(download.MaxRanges, timings)
	f.gate.PauseWhile(staging.MustPause)
	blob := blobs[0]
	wanted, err := checksumsOf(entry.SHA256, blob)
	if err != nil {
		return summary, err
	}
	if err := f.space.grow(max(blob.Size, 0) + bookkeeping(blob)); err != nil {
		return summary, err
	}

	var result download.Result
	switch entry.Kind {
	case content.File:
		result, err = f.file(ctx, blob, wanted)
	case content.Archive:
		result, err = f.archive(ctx, staging.DataPath(), blob, wanted)
	default:
		err = fmt.Errorf("this agent does not know entries of kind %q: upgrade it", entry.Kind)
	}
	if err != nil {
		return summary, f.dropIfWrong(err, staging.DataPath(), blob)
	}
	receipts, err := createReceipts(staging.MetaDir())
	if err != nil {
		return summary, err
	}
	if err := errors.Join(f.record(receipts, blob, result), receipts.close()); err != nil {
		return summary, err
	}
	return result.Summary(), nil
}

func (f *filler) file(ctx context.Context, blob content.Blob, wanted checksums) (download.Result, error) {
	parent, err := os.OpenRoot(filepath.Dir(f.staging.DataPath()))
	if err != nil {
		return download.Result{}, err
	}
	defer parent.Close()
	return f.fetchFile(ctx, parent, filepath.Base(f.staging.DataPath()), blob, wanted, f.journalPath(blob))
}

// fetchFile makes name in root the finished file of blob.
func (f *filler) fetchFile(ctx context.Context, root *os.Root, name string, blob content.Blob, wanted checksums, journal string) (download.Result, error) {
	file, err := root.OpenFile(name, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return download.Result{}, err
	}
	request := f.request(blob, file, wanted, journal)
	request.Durable = true
	result, err := fetch(ctx, request, wanted)
	if err == nil {
		err = file.Chmod(content.FileMode)
	}
	if err = errors.Join(err, file.Close()); err == nil && blob.ModTime != 0 {
		err = root.Chtimes(name, time.Time{}, time.Unix(blob.ModTime, 0))
	}
	return result, err
}

func (f *filler) request(blob content.Blob, file *os.File, wanted checksums, journal string) download.Request {
	return download.Request{
		From:     f.from,
		Peers:    f.sharing.Peers,
		Blob:     blob,
		File:     file,
		Gate:     f.gate,
		Journal:  journal,
		Verified: len(wanted) > 0,
		Fetched:  f.staging.Fetched,
		Grow:     f.space.grow,
		Began:    func(running *download.Download) { f.sharing.Shelf.put(blob, Copy{running: running}) },
	}
}

func fetch(ctx context.Context, request download.Request, wanted checksums) (download.Result, error) {
	if len(wanted) == 0 {
		return download.Fetch(ctx, request)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	running := download.Start(ctx, request)
	verifyErr := wanted.verify(running)
	cancel() // The download is over, unless reading the file back failed.
	result, err := running.Wait()
	if verifyErr != nil {
		err = verifyErr
	}
	return result, err
}

// dropIfWrong returns err. If that says that blob's bytes are wrong, it leaves none for a later try to resume.
func (f *filler) dropIfWrong(err error, data string, blob content.Blob) error {
	if fault.ReasonOf(err) != fault.ChecksumMismatch {
		return err
	}
	return errors.Join(err, os.RemoveAll(data), remove(f.spoolPath(blob)), remove(f.journalPath(blob)))
}

func (f *filler) spoolPath(blob content.Blob) string {
	if f.keepsPacked() {
		return filepath.Join(f.sharing.Shelf.packed.Name(), blobKey(blob))
	}
	return filepath.Join(f.staging.ScratchDir(), "spool-"+blobKey(blob))
}

func (f *filler) journalPath(blob content.Blob) string {
	return filepath.Join(f.staging.ScratchDir(), "journal-"+blobKey(blob))
}

// blobKey names a blob's own files. Packed blobs may share a path, so that alone would not do.
func blobKey(blob content.Blob) string {
	if !blob.Unpack {
		return string(content.KeyOf(blob.Path))
	}
	if blob.Selection != nil {
		selection, _ := json.Marshal(blob.Selection) // Strings and a bool always encode.
		return string(content.KeyOf(blob.Path, blob.Version, blob.Digest, string(selection)))
	}
	return string(content.KeyOf(blob.Path, blob.Version, blob.Digest))
}

// remove succeeds if the file is not there.
func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
