package fill

import (
	"crypto/sha1"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"strings"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	algorithmSHA256  = "sha256"
	algorithmGitSHA1 = "git-sha1"
	algorithmCRC32C  = "crc32c"
)

// checksum is what the user or the source says that a blob hashes to.
type checksum struct {
	algorithm, hex string
	fromUser       bool
	// stored is true for a blob's Checksum. Readers do not wait for that, since the blob's version ties its pieces together.
	stored bool
}

// errStoredChecksum marks a mismatch that was found after readers may have had some of the bytes.
var errStoredChecksum = errors.New("the bytes do not match the checksum that the source has stored with them")

// checksums has at most one of each algorithm.
type checksums []checksum

func checksumsOf(userSHA256 string, pinned content.Blob) (checksums, error) {
	var wanted checksums
	if userSHA256 != "" {
		wanted = append(wanted, checksum{algorithm: algorithmSHA256, hex: strings.ToLower(userSHA256), fromUser: true})
	}
	if algorithm, digits, ok := strings.Cut(pinned.Checksum, ":"); ok && userSHA256 == "" && pinned.Digest == "" {
		if algorithm == algorithmCRC32C || source.IsDigest(algorithm, digits) {
			return checksums{{algorithm: algorithm, hex: digits, stored: true}}, nil
		}
	}
	if pinned.Digest == "" {
		return wanted, nil
	}
	algorithm, digits, _ := strings.Cut(strings.ToLower(strings.TrimPrefix(pinned.Digest, content.SelectionDigestPrefix)), ":")
	switch {
	case algorithm != algorithmSHA256 && algorithm != algorithmGitSHA1 && !source.IsDigest(algorithm, digits):
		return nil, fault.New(fault.InvalidSpec,
			"the source gives a digest of kind %.20q, which cannot be verified: publish it with sha256", algorithm)
	case algorithm == algorithmSHA256 && userSHA256 != "":
		return wanted, wanted[0].compare(digits) // No download could satisfy two that differ.
	}
	return append(wanted, checksum{algorithm: algorithm, hex: digits}), nil
}

// identifies reports whether a digest of the whole decides which bytes are right, so that no version is needed.
func (wanted checksums) identifies() bool { return len(wanted) > 0 && !wanted[0].stored }

func (c checksum) compare(got string) error {
	switch {
	case got == c.hex:
		return nil
	case c.stored:
		return fault.New(fault.ChecksumMismatch, "%w (%s %s, not %s): upload the file again, or check any proxy on the way",
			errStoredChecksum, c.algorithm, got, c.hex)
	case c.fromUser:
		return fault.New(fault.ChecksumMismatch, "the source's bytes have sha256 %s, but the spec demands %s: "+
			"correct the item's sha256, or restore the file", got, c.hex)
	case c.algorithm != algorithmSHA256 && c.algorithm != algorithmGitSHA1:
		return fault.New(fault.ChecksumMismatch, "the source's bytes have %s %s, but the URI demands %s: "+
			"correct the URI, or restore the file", c.algorithm, got, c.hex)
	}
	return fault.New(fault.ChecksumMismatch, "the source's bytes have %s %s, but the source lists %s: "+
		"publish the file again, or check any proxy or mirror before it", c.algorithm, got, c.hex)
}

// verify hashes behind the download. It returns the download's error, if that fails.
func (wanted checksums) verify(running *blob.Blob, meter *stage.Meter) error {
	if len(wanted) == 0 {
		return nil
	}
	meter.Enter(stage.Hashing)
	defer meter.Leave(stage.Hashing)
	reader := &blob.Reader{Blob: running, Meter: meter, Stage: stage.Hashing}
	hashes, writers := make([]hash.Hash, len(wanted)), make([]io.Writer, len(wanted))
	for i, c := range wanted {
		var err error
		if hashes[i], err = c.start(reader); err != nil {
			return err
		}
		writers[i] = hashes[i]
	}
	if _, err := blob.Copy(io.MultiWriter(writers...), reader); err != nil {
		return err
	}
	for i, c := range wanted {
		if err := c.compare(hex.EncodeToString(hashes[i].Sum(nil))); err != nil {
			return err
		}
	}
	return nil
}

func (c checksum) start(running *blob.Reader) (hash.Hash, error) {
	if c.algorithm == algorithmCRC32C {
		return crc32.New(crc32.MakeTable(crc32.Castagnoli)), nil
	}
	if c.algorithm != algorithmGitSHA1 {
		return source.NewHash(c.algorithm), nil
	}
	// A git blob id covers the size first, which only the end may tell. Git holds only small files.
	result, err := running.Wait()
	if err != nil {
		return nil, err
	}
	id := sha1.New()
	_, _ = fmt.Fprintf(id, "blob %d\x00", result.Size)
	return id, nil
}
