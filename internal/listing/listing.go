// Package listing packs a list of blobs for storage and transport: one JSON object a line, compressed with zstd.
package listing

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/jobcache/jobcache/internal/content"
)

// Neighbouring lines are what is alike, so a small window compresses as well as a large one.
const window = 256 << 10

// Pack sorts blobs by path, and returns them packed, with a digest that does not depend on the compressor.
func Pack(blobs []content.Blob) (packed []byte, digest string, err error) {
	slices.SortFunc(blobs, func(a, b content.Blob) int {
		return cmp.Or(strings.Compare(a.Path, b.Path), strings.Compare(a.Digest, b.Digest)) // Packed blobs may share a path.
	})
	var out bytes.Buffer
	compressor, err := zstd.NewWriter(&out, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(window),
		zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithZeroFrames(true))
	if err != nil {
		return nil, "", err
	}
	hash := sha256.New()
	encoder := json.NewEncoder(io.MultiWriter(compressor, hash))
	for i := range blobs {
		if err := encoder.Encode(&blobs[i]); err != nil {
			return nil, "", err
		}
	}
	if err := compressor.Close(); err != nil {
		return nil, "", err
	}
	return out.Bytes(), hex.EncodeToString(hash.Sum(nil)), nil
}

// maxUnpacked is more than the lines of the longest listing take.
const maxUnpacked = 4 << 30

// Verify checks, in little memory, that bytes from a stranger are the listing with a digest.
func Verify(packed []byte, digest string) error {
	decompressor, err := zstd.NewReader(bytes.NewReader(packed), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(window))
	if err != nil {
		return err
	}
	defer decompressor.Close()
	hash := sha256.New()
	if n, err := io.Copy(hash, io.LimitReader(decompressor, maxUnpacked)); err != nil {
		return err
	} else if len(packed) == 0 || n == maxUnpacked || hex.EncodeToString(hash.Sum(nil)) != digest {
		return errors.New("the listing does not have the pinned digest")
	}
	return nil
}

// Unpack reverses Pack.
func Unpack(packed []byte) ([]content.Blob, error) {
	if len(packed) == 0 {
		return nil, errors.New("the listing is missing") // that of an empty directory still has a frame
	}
	decompressor, err := zstd.NewReader(bytes.NewReader(packed), zstd.WithDecoderConcurrency(1))
	if err != nil {
		return nil, err
	}
	defer decompressor.Close()
	var blobs []content.Blob
	for decoder := json.NewDecoder(decompressor); ; {
		var blob content.Blob
		if err := decoder.Decode(&blob); err == io.EOF {
			return blobs, nil
		} else if err != nil {
			return nil, fmt.Errorf("reading a listing: %w", err)
		}
		blobs = append(blobs, blob)
	}
}
