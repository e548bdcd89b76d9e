package fill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/diskio"
	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/agent/unpack"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
)

// Staging is a store.Staging, which says what each method does.
type Staging interface {
	DataPath() string
	ScratchDir() string
	MetaDir() string
	PackedDir() string
	Reserve(bytes int64) error
	ReserveInodes(inodes int64) error
	Fits(bytes int64) bool
	Predecessor() (dataPath, metaDir string, ok bool)
}

// layout puts an entry's blobs in their places, going on from what an earlier try has left.
type layout struct {
	staging    Staging
	entry      content.Entry
	room       *reservation
	downloader *download.Downloader
	// checking and unpacking are for the workers that read a blob behind its download.
	checking, unpacking *stage.Meter
	// fitsInMemory reports whether the page cache can hold the entry, and streamed whether pods read it as it comes.
	fitsInMemory, streamed func() bool
	progress               *Progress
	// reserved is called once there is room for all of the entry's blobs.
	reserved func()
	// offered has the blobs that other nodes can follow. It is nil if peers are turned off.
	offered *blob.Index
	records *manifest.RecordWriter
	// unpacked has the hashes of the files that this try has unpacked.
	unpacked *blob.Index
	// unversioned is true for a file or an archive whose source cannot show whether it has changed.
	unversioned bool
	// lastCheck is the predecessor's, if files were linked from it without being read. Otherwise it is zero.
	lastCheck time.Time
}

func newLayout(staging Staging, entry content.Entry, node *budget.Budget, spent func(stage.Stage, time.Duration)) *layout {
	return &layout{
		staging: staging, entry: entry, room: &reservation{staging: staging},
		downloader: &download.Downloader{Disks: node.Disks, CPU: node.CPU},
		checking:   stage.NewMeter(spent), unpacking: stage.NewMeter(spent),
		fitsInMemory: sync.OnceValue(func() bool { return diskio.FitsInMemory(entry.Size) }),
		streamed:     func() bool { return false }, progress: &Progress{dataPath: staging.DataPath()}, reserved: func() {},
	}
}

// run flushes nothing: the store does that.
func (l *layout) run(ctx context.Context, listed listing.Blobs) (result store.Result, err error) {
	// The records of an earlier try say which files need not be fetched again.
	earlier := filepath.Join(l.staging.ScratchDir(), manifest.RecordsFile)
	err = os.Rename(filepath.Join(l.staging.MetaDir(), manifest.RecordsFile), earlier)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return result, err
	}
	if l.records, err = manifest.CreateRecords(l.staging.MetaDir()); err != nil {
		return result, err
	}
	l.unpacked = blob.NewIndex(l.staging.MetaDir())
	defer l.unpacked.Close()
	if l.entry.Kind == content.Directory {
		err = l.directory(ctx, listed, earlier)
	} else {
		var hashes blob.Hashes
		hashes, err = l.single(ctx, listed)
		result = store.Result{Size: hashes.Size, Digest: hashes.Digest()}
	}
	if err := errors.Join(err, l.records.Close(), os.RemoveAll(earlier)); err != nil {
		return store.Result{}, err
	}
	l.unpacked.Seal()
	result.ManifestDigest, err = l.writeManifest(ctx)
	return result, err
}

// single makes a file or an unpacked archive.
func (l *layout) single(ctx context.Context, listed listing.Blobs) (hashes blob.Hashes, err error) {
	blobs, err := listing.Collect(listed)
	if err != nil {
		return hashes, err
	}
	if len(blobs) != 1 {
		return hashes, fmt.Errorf("an entry of kind %q has %d blobs, not one", l.entry.Kind, len(blobs))
	}
	pinned, data := blobs[0], l.staging.DataPath()
	l.unversioned = pinned.Version == "" && pinned.Digest == "" && l.entry.SHA256 == ""
	if err := l.room.grow(max(pinned.Size, 0) + bookkeeping(pinned)); err != nil {
		return hashes, err
	}
	if l.entry.Kind == content.Archive {
		return l.archive(ctx, data, pinned)
	}
	// A pod may have the file of an earlier try open, so only a journal lets this try write to it.
	if _, err := os.Stat(l.journalPath(pinned)); err != nil || !download.Resumable(pinned.Size) {
		if err := os.RemoveAll(data); err != nil {
			return hashes, err
		}
	}
	l.reserved()
	parent, err := os.OpenRoot(filepath.Dir(data))
	if err != nil {
		return hashes, err
	}
	defer parent.Close()
	if hashes, err = l.file(ctx, parent, filepath.Base(data), pinned); err == nil {
		l.progress.setWhole(0)
	}
	return hashes, err
}

// file makes name in root the finished file of a blob.
func (l *layout) file(ctx context.Context, root *os.Root, name string, pinned content.Blob) (blob.Hashes, error) {
	file, err := root.OpenFile(name, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return blob.Hashes{}, err
	}
	hashes, err := l.download(ctx, pinned, file, nil)
	err = errors.Join(err, file.Chmod(content.FileMode), file.Close())
	if err == nil && pinned.ModTime != 0 {
		err = root.Chtimes(name, time.Time{}, time.Unix(pinned.ModTime, 0))
	}
	return hashes, err
}

// download gets a blob into a file, verifies it, and records it. If unpack is set, it reads the blob as that arrives.
func (l *layout) download(
	ctx context.Context, pinned content.Blob, file *os.File, unpack func(context.Context, *blob.Blob) error,
) (blob.Hashes, error) {
	wanted, err := checksumsOf(l.entry.SHA256, pinned)
	if err != nil {
		return blob.Hashes{}, err
	}
	request := download.Request{
		Blob: pinned, Name: blob.Name(l.entry.Kind, pinned), File: file, Checksummed: wanted.identifies(), Grow: l.room.grow,
		Durable: unpack == nil || l.offered != nil, Caching: diskio.CacheWhileItKeepsUp,
	}
	if download.Resumable(pinned.Size) { // A smaller one always goes through the page cache.
		if !l.fitsInMemory() {
			request.Caching = diskio.CacheNever
		} else if unpack != nil || len(wanted) > 0 || l.streamed() {
			request.Caching = diskio.CacheAlways
		}
	}
	if l.entry.Kind != content.Directory || pinned.Size >= journalFrom {
		request.Journal = l.journalPath(pinned)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	transfer := l.downloader.Start(ctx, request)
	defer l.progress.track(transfer)()
	running := transfer.Pieces
	l.offered.Start(request.Name, running)

	var unpackErr error
	var unpacking sync.WaitGroup
	if unpack != nil {
		unpacking.Go(func() {
			// A bad archive may be the sign of a wrong or changed file, which only the last byte tells.
			if unpackErr = unpack(ctx, running); unpackErr != nil && fault.ReasonOf(unpackErr) != fault.BadArchive {
				cancel(unpackErr)
			}
		})
	}
	verifyErr := wanted.verify(running, l.checking)
	if verifyErr != nil {
		cancel(verifyErr)
	}
	hashes, err := running.Wait()
	unpacking.Wait()
	if err := cmp.Or(verifyErr, err, unpackErr); err != nil {
		return hashes, err
	}
	return hashes, l.record(pinned, hashes)
}

// record notes a finished blob for the manifest, for later versions and for peers.
func (l *layout) record(pinned content.Blob, hashes blob.Hashes) error {
	return errors.Join(l.offered.Finish(blob.Name(l.entry.Kind, pinned), hashes), l.records.Add(pinned, hashes))
}

func (l *layout) journalPath(pinned content.Blob) string {
	return filepath.Join(l.staging.ScratchDir(), "journal-"+blob.FileKey(pinned))
}

func (l *layout) writeManifest(ctx context.Context) (digest string, err error) {
	// The store flushes a large tree with syncfs. Starting that now lets the disk work while the manifest is written.
	var flushing sync.WaitGroup
	l.checking.Enter(stage.Hashing)
	defer func() {
		l.checking.Move(stage.Hashing, stage.Flushing)
		flushing.Wait()
		l.checking.Leave(stage.Flushing)
	}()
	if l.room.unpackedInodes.Load() > manyFiles {
		flushing.Go(func() {
			if dir, err := os.Open(l.staging.MetaDir()); err == nil {
				_, _ = unix.Syncfs(int(dir.Fd())), dir.Close() // The store's own flush reports a failure.
			}
		})
	}
	meta := l.staging.MetaDir()
	data := manifest.Tree{Path: l.staging.DataPath(), Unpacked: l.unpacked}
	digest, err = manifest.Write(ctx, filepath.Join(meta, manifest.File), data, l.entry.Kind, meta)
	return digest, cmp.Or(err, manifest.SetLastCheck(meta, l.lastCheck))
}

const manyFiles = 100

// archiveError marks the failure to get a blob that is unpacked. A peer may still have its files.
type archiveError struct{ error }

func (e archiveError) Unwrap() error { return e.error }

// archive downloads a blob into a file of its own, and unpacks it into dir as it arrives.
func (l *layout) archive(ctx context.Context, dir string, pinned content.Blob) (blob.Hashes, error) {
	if err := makeEmptyDirectory(dir); err != nil {
		return blob.Hashes{}, err
	}
	packed, err := os.OpenFile(l.packedPath(pinned), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return blob.Hashes{}, err
	}
	defer packed.Close()
	hashes, err := l.download(ctx, pinned, packed, func(ctx context.Context, running *blob.Blob) error {
		l.unpacking.Enter(stage.Unpacking)
		defer l.unpacking.Leave(stage.Unpacking)
		input := arriving{&blob.Reader{Blob: running, Meter: l.unpacking, Stage: stage.Unpacking}}
		return unpack.Into(ctx, dir, input, unpack.Options{
			StripComponents: l.entry.StripComponents, Grow: l.room.grow, GrowInodes: l.room.growUnpacked,
			Written: l.unpacked,
		})
	})
	if err != nil {
		return hashes, archiveError{err}
	}
	if l.offered == nil { // Removed before the store's flush, the packed bytes need never reach the disk.
		err = os.Remove(packed.Name())
	}
	return hashes, errors.Join(err, os.RemoveAll(l.journalPath(pinned)))
}

// packedPath is in the packed directory if the blob is to stay for peers.
func (l *layout) packedPath(pinned content.Blob) string {
	if l.offered != nil {
		return filepath.Join(l.staging.PackedDir(), blob.FileKey(pinned))
	}
	return filepath.Join(l.staging.ScratchDir(), "spool-"+blob.FileKey(pinned))
}

// arriving is a download as an unpack.Input.
type arriving struct{ *blob.Reader }

// Whole need not watch its context, since the download ends with that too.
func (a arriving) Whole(context.Context) (io.ReaderAt, int64, error) {
	hashes, err := a.Wait()
	return a.Reader, hashes.Size, err
}

func makeEmptyDirectory(path string) error {
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(path, content.DirectoryMode), os.Chmod(path, content.DirectoryMode))
}

func openEmptyDirectory(path string) (*os.Root, error) {
	if err := makeEmptyDirectory(path); err != nil {
		return nil, err
	}
	return os.OpenRoot(path)
}

// makeDirectoryIn creates a directory with the right mode whatever the umask, or takes the one that is there.
func makeDirectoryIn(root *os.Root, name string) error {
	if err := root.Mkdir(name, content.DirectoryMode); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return root.Chmod(name, content.DirectoryMode)
}
