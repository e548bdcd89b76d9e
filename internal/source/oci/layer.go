package oci

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"path"
	"strings"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	// headBytes is how much of a layer is read to find its first member. It holds a whole zstd block.
	headBytes = 256 << 10
	// maxHeadWindow bounds the memory for decompressing that.
	maxHeadWindow = 8 << 20
)

var (
	gzipMagic = []byte{0x1f, 0x8b}
	zstdMagic = []byte{0x28, 0xb5, 0x2f, 0xfd}
)

// layerName is the path that a layer's annotations give it, or "". "cnai" is ModelPack's former name.
func layerName(layer ocispec.Descriptor) string {
	annotations := layer.Annotations
	return cmp.Or(annotations["org.cncf.model.filepath"], annotations["org.cnai.model.filepath"], annotations[ocispec.AnnotationTitle])
}

// blobOf returns a layer as a blob with no path.
func blobOf(layer ocispec.Descriptor) (content.Blob, error) {
	if layer.Digest.Validate() != nil || layer.Digest.Algorithm() != digest.SHA256 || layer.Size < 0 {
		return content.Blob{}, fault.New(fault.InvalidSpec, "the layer %.300q has no valid SHA-256 digest and size: push it again, with SHA-256 digests",
			cmp.Or(layerName(layer), string(layer.Digest)))
	}
	return content.Blob{Version: layer.Digest.String(), Digest: layer.Digest.String(), Size: layer.Size}, nil
}

// withSelection makes a blob serve only some of its members.
func withSelection(blob content.Blob, selection content.Selection) content.Blob {
	blob.Unpack, blob.Selection, blob.Digest = true, &selection, content.SelectionDigestPrefix+blob.Digest
	return blob
}

// firstMember returns the path of the first member of a tar layer that is not a directory.
// It is "" if the layer does not start like a tar. A layer never changes, so the answer is cached.
func (r *repository) firstMember(ctx context.Context, blob content.Blob) (string, error) {
	key := "first member " + blob.Version
	if name, ok := r.cache.Get(key); ok {
		return string(name), nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	body, err := r.Open(ctx, blob, 0, min(headBytes, blob.Size))
	if err != nil {
		return "", r.explainMissing(err, blob)
	}
	defer body.Close()
	name, err := readFirstMember(bufio.NewReader(body))
	// A failed download is a fault. Any other error says that the bytes are no tar.
	if _, failed := errors.AsType[*fault.Error](err); failed || errors.Is(err, context.Canceled) {
		return "", r.explainMissing(err, blob)
	}
	r.cache.Put(key, []byte(name))
	return name, nil
}

func readFirstMember(packed *bufio.Reader) (string, error) {
	magic, err := packed.Peek(len(zstdMagic))
	if err != nil {
		return "", err
	}
	var plain io.Reader = packed
	switch {
	case bytes.HasPrefix(magic, gzipMagic):
		if plain, err = gzip.NewReader(packed); err != nil {
			return "", err
		}
	case bytes.Equal(magic, zstdMagic):
		decoder, err := zstd.NewReader(packed, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxHeadWindow))
		if err != nil {
			return "", err
		}
		defer decoder.Close()
		plain = decoder
	}
	for members := tar.NewReader(io.LimitReader(plain, headBytes)); ; {
		header, err := members.Next()
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return "", err
		}
		if header.Typeflag != tar.TypeDir && header.Typeflag != tar.TypeXGlobalHeader {
			return strings.TrimPrefix(path.Clean("/"+header.Name), "/"), nil
		}
	}
}

// within reports whether name is dir, or is below it.
func within(name, dir string) bool { return dir == "." || strings.HasPrefix(name+"/", dir+"/") }
