// Package listing packs a list of blobs for storage and transport: one JSON object a line, sorted by path and
// compressed with zstd. A listing of any length is built and read in little memory.
package listing

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"sync/atomic"

	"github.com/klauspost/compress/zstd"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/spill"
)

const (
	// Similar lines are next to each other, so a small window compresses as well as a large one.
	window = 256 << 10
	// MaxPacked is the largest packed listing. It is enough for a million paths of a thousand random letters each.
	MaxPacked = 1 << 30
	// maxUnpacked is above the size of any valid listing, and stops a decompression bomb.
	maxUnpacked = 4 << 30
)

// ErrWrongDigest means that a received listing does not have the expected digest.
var ErrWrongDigest = errors.New("the listing does not have the pinned digest")

var errTooLong = fault.New(fault.TooLarge,
	"the directory's paths and versions compress to more than 1 GiB, which is the limit: "+
		"narrow it with include or exclude")

// Blobs yields a listing's blobs in order, and ends after an error. It can be ranged over more than once.
type Blobs = iter.Seq2[content.Blob, error]

// Of yields the blobs that it is given.
func Of(blobs ...content.Blob) Blobs {
	return func(yield func(content.Blob, error) bool) {
		for _, blob := range blobs {
			if !yield(blob, nil) {
				return
			}
		}
	}
}

// Collect returns all blobs at once. It is for listings that are known to be short.
func Collect(blobs Blobs) ([]content.Blob, error) {
	var all []content.Blob
	for blob, err := range blobs {
		if err != nil {
			return nil, err
		}
		all = append(all, blob)
	}
	return all, nil
}

// Listing is a packed listing, in memory or in a temporary file. It is safe for concurrent use.
type Listing struct {
	// Digest is the SHA-256 of the uncompressed lines, so it does not depend on the compressor.
	Digest string
	// Totals is set only by Write.
	Totals

	packed *spill.Buffer
	// shares is the number of users beyond the first.
	shares atomic.Int32
}

// Totals sums up a listing.
type Totals struct {
	Files int
	// FileBytes is the size of the files together.
	FileBytes     int64
	NewestModTime int64
	First         content.Blob
}

// Write packs blobs, which must be in order. The caller closes the result.
func Write(dir *spill.Dir, blobs Blobs) (_ *Listing, err error) {
	l := &Listing{packed: dir.NewBuffer()}
	defer func() {
		if err != nil {
			l.Close()
		}
	}()
	compressor, err := zstd.NewWriter(l.packed, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(window),
		zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithZeroFrames(true))
	if err != nil {
		return nil, err
	}
	hash := sha256.New()
	encoder := json.NewEncoder(io.MultiWriter(compressor, hash))
	for blob, err := range blobs {
		if err != nil {
			return nil, err
		}
		if err := encoder.Encode(&blob); err != nil {
			return nil, storageFault(err)
		}
		if l.packed.Size() > MaxPacked {
			return nil, errTooLong
		}
		l.Files++
		if l.Files == 1 {
			l.First = blob
		}
		l.FileBytes += max(blob.Size, 0)
		l.NewestModTime = max(l.NewestModTime, blob.ModTime)
	}
	if err := errors.Join(compressor.Close(), l.packed.Trim()); err != nil {
		return nil, storageFault(err)
	}
	l.Digest = hex.EncodeToString(hash.Sum(nil))
	return l, nil
}

func storageFault(err error) error {
	return fault.New(fault.SourceUnavailable,
		"its listing cannot be stored just now: %w; wait for other large directories, "+
			"or check the controller's disk", err)
}

// Pack sorts a short list of blobs, and returns it packed, with its digest.
func Pack(blobs []content.Blob) (packed []byte, digest string, err error) {
	slices.SortFunc(blobs, compare)
	l, err := Write(nil, Of(blobs...))
	if err != nil {
		return nil, "", err
	}
	packed, _ = l.Bytes()
	return packed, l.Digest, nil
}

// FromBytes returns a Listing for bytes that are already packed. It does not verify digest.
func FromBytes(packed []byte, digest string) *Listing {
	return &Listing{Digest: digest, packed: spill.FromBytes(packed)}
}

// Receive stores a packed listing as it arrives, and checks it against its digest. The caller closes the result.
func Receive(dir *spill.Dir, packed io.Reader, digest string) (*Listing, error) {
	l := &Listing{Digest: digest, packed: dir.NewBuffer()}
	_, err := io.Copy(l.packed, io.LimitReader(packed, MaxPacked+spill.MemoryLimit))
	if err == nil {
		err = l.packed.Trim()
	}
	if err == nil && (l.packed.Size() == 0 || verify(l.Reader(), digest) != nil) {
		err = ErrWrongDigest
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// Save writes the packed form to a file, and closes that.
func (l *Listing) Save(file io.WriteCloser) error {
	_, err := io.Copy(file, l.Reader())
	return errors.Join(err, file.Close())
}

// Bytes returns the packed form, unless that is in a file.
func (l *Listing) Bytes() (packed []byte, inMemory bool) { return l.packed.Bytes() }

// Reader reads the packed form.
func (l *Listing) Reader() *io.SectionReader { return l.packed.Reader() }

// Blobs reads the listing.
func (l *Listing) Blobs() Blobs { return Read(l.Reader()) }

// Share adds a user of the listing, who must also call Close.
func (l *Listing) Share() *Listing {
	l.shares.Add(1)
	return l
}

// Close removes the listing's file once its last user has called it. A nil Listing may be closed too.
func (l *Listing) Close() {
	if l != nil && l.shares.Add(-1) < 0 {
		l.packed.Close()
	}
}

func verify(packed io.Reader, digest string) error {
	decompressor, err := zstd.NewReader(packed, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(window))
	if err != nil {
		return err
	}
	defer decompressor.Close()
	hash := sha256.New()
	if n, err := io.Copy(hash, io.LimitReader(decompressor, maxUnpacked)); err != nil {
		return err
	} else if n == maxUnpacked || hex.EncodeToString(hash.Sum(nil)) != digest {
		return ErrWrongDigest
	}
	return nil
}

// Read yields the blobs of a packed listing.
func Read(packed *io.SectionReader) Blobs {
	return func(yield func(content.Blob, error) bool) {
		if packed.Size() == 0 { // Even an empty directory's listing has a zstd frame.
			yield(content.Blob{}, errors.New("the listing is missing"))
			return
		}
		decompressor, err := zstd.NewReader(io.NewSectionReader(packed, 0, packed.Size()), zstd.WithDecoderConcurrency(1))
		if err != nil {
			yield(content.Blob{}, err)
			return
		}
		defer decompressor.Close()
		for decoder := json.NewDecoder(decompressor); ; {
			var blob content.Blob
			if err := decoder.Decode(&blob); err == io.EOF {
				return
			} else if err != nil {
				yield(content.Blob{}, fmt.Errorf("reading a listing: %w", err))
				return
			}
			if !yield(blob, nil) {
				return
			}
		}
	}
}
