package unpack

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
)

// inFrames compresses each part of data by itself. size returns the length of the next part.
func inFrames(t *testing.T, data []byte, size func() int) (packed []byte) {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest))
	require.NoError(t, err)
	for len(data) > 0 {
		n := min(size(), len(data))
		packed, data = encoder.EncodeAll(data[:n], packed), data[n:]
	}
	return packed
}

func TestZstdFramesOnManyCores(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(8))
	files := layout{"large": strings.Repeat(noise(1, 1000), 40<<10)}
	for i := range 50 {
		files[fmt.Sprint("file", i)] = noise(byte(i), 50_000)
	}
	plain := tarOf(t, members(files)...)
	random, sizes := rand.New(rand.NewPCG(1, 2)), []int{1000, 1 << 20, 36 << 20, 1 << 20}
	mixed := inFrames(t, plain, func() int { return 1 + random.IntN(1<<(4+random.IntN(19))) })
	for name, packed := range map[string][]byte{
		"one frame":          piped(t, plain, "zstd", "-1"),
		"pzstd":              piped(t, plain, "pzstd", "-1", "-p", "2"),
		"frames of any size": mixed,
		"zeros at the end":   slices.Concat(mixed, make([]byte, 10240)),
		"one too large for a job": inFrames(t, plain, func() int {
			sizes = append(sizes[1:], sizes[0])
			return sizes[3]
		}),
	} {
		t.Run(name, func(t *testing.T) { requireTree(t, files, unpacked(t, packed, Options{})) })
	}

	flipped := bytes.Clone(mixed)
	flipped[len(flipped)/2]++
	for name, packed := range map[string][]byte{"cut short": mixed[:len(mixed)/2], "damaged": flipped} {
		assert.Equal(t, fault.BadArchive, fault.ReasonOf(refusal(t, packed, Options{})), name)
	}

	// No archive has kept any memory. While others have all of it, frames are decoded in turn.
	require.NoError(t, jobMemory().Acquire(t.Context(), maxJobMemory()))
	defer jobMemory().Release(maxJobMemory())
	requireTree(t, files, unpacked(t, mixed, Options{}))
}
