package listing

import (
	"encoding/binary"
	"io"

	"github.com/klauspost/compress/zstd"

	"github.com/jobcache/jobcache/internal/content"
)

// A sorted run is a series of blocks. Each is a 4-byte length followed by about blockBytes of blobs, compressed. A
// reader holds only one block in memory, so many runs can be merged at once.
const blockBytes = 16 << 10

// The options are valid, so there is no error.
var (
	blockEncoder, _ = zstd.NewWriter(nil, zstd.WithEncoderConcurrency(4), zstd.WithWindowSize(2*blockBytes),
		zstd.WithEncoderLevel(zstd.SpeedFastest))
	blockDecoder, _ = zstd.NewReader(nil, zstd.WithDecoderConcurrency(4))
)

func writeBlocks(w io.Writer, blobs []content.Blob) error {
	var plain, block []byte
	for i, blob := range blobs {
		plain = AppendBlob(plain, blob)
		if len(plain) < blockBytes && i < len(blobs)-1 {
			continue
		}
		block = blockEncoder.EncodeAll(plain, append(block[:0], 0, 0, 0, 0))
		binary.LittleEndian.PutUint32(block, uint32(len(block)-4))
		if _, err := w.Write(block); err != nil {
			return err
		}
		plain = plain[:0]
	}
	return nil
}

type runReader struct {
	blocks  io.Reader
	current content.Blob
	// plain is the current block, decompressed, and unread is the part of it that has not been decoded yet.
	plain, unread []byte
}

// advance sets current to the next blob.
func (r *runReader) advance() (more bool, err error) {
	if len(r.unread) == 0 {
		var length [4]byte
		if _, err := io.ReadFull(r.blocks, length[:]); err == io.EOF {
			return false, nil
		} else if err != nil {
			return false, err
		}
		block := make([]byte, binary.LittleEndian.Uint32(length[:]))
		if _, err := io.ReadFull(r.blocks, block); err != nil {
			return false, err
		}
		if r.plain, err = blockDecoder.DecodeAll(block, r.plain[:0]); err != nil {
			return false, err
		}
		r.unread = r.plain
	}
	r.current, r.unread = CutBlob(r.unread)
	return true, nil
}

// AppendBlob encodes a blob for a temporary file. The encoding is much faster than JSON. It is never stored, so it may
// change between releases.
func AppendBlob(data []byte, blob content.Blob) []byte {
	var unpack int64
	if blob.Unpack {
		unpack = 1
	}
	for _, number := range [...]int64{blob.Size, blob.ModTime, unpack} {
		data = binary.AppendVarint(data, number)
	}
	for _, text := range [...]string{blob.Path, blob.Version, blob.Digest, blob.Checksum} {
		data = append(binary.AppendVarint(data, int64(len(text))), text...)
	}
	return data
}

// CutBlob decodes what AppendBlob wrote, and returns what follows it.
func CutBlob(data []byte) (blob content.Blob, rest []byte) {
	number := func() int64 {
		value, length := binary.Varint(data)
		data = data[length:]
		return value
	}
	text := func() string {
		length := number()
		value := string(data[:length])
		data = data[length:]
		return value
	}
	blob.Size, blob.ModTime, blob.Unpack = number(), number(), number() == 1
	blob.Path, blob.Version, blob.Digest, blob.Checksum = text(), text(), text(), text()
	return blob, data
}
