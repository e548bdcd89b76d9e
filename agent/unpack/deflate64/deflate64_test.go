package deflate64

import (
	"archive/zip"
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/need"
)

func packedBy7z(t *testing.T, data []byte) []byte {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "f"), data, 0o644))
	cmd := exec.Command(need.Program(t, "7z"), "a", "-tzip", "-mm=Deflate64", "a.zip", "f")
	cmd.Dir = dir
	require.NoError(t, cmd.Run())
	archive, err := zip.OpenReader(filepath.Join(dir, "a.zip"))
	require.NoError(t, err)
	defer archive.Close()
	require.EqualValues(t, 9, archive.File[0].Method)
	raw, err := archive.File[0].OpenRaw()
	require.NoError(t, err)
	packed, err := io.ReadAll(raw)
	require.NoError(t, err)
	return packed
}

func decode(packed []byte) ([]byte, error) {
	return io.ReadAll(NewReader(bytes.NewReader(packed)))
}

// skewed has rare bytes, which get long codes.
func skewed(size int) []byte {
	random := rand.New(rand.NewPCG(1, 2))
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(random.ExpFloat64() * 12)
	}
	return data
}

func TestAgainst7z(t *testing.T) {
	noise := make([]byte, 200_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	for name, data := range map[string][]byte{
		"fixed codes":   []byte(strings.Repeat("abc", 20)),
		"long codes":    skewed(200_000),
		"far matches":   bytes.Join([][]byte{noise[:65_000], noise[:40_000], noise[:40_000]}, nil),
		"stored blocks": append(make([]byte, 100_000), noise...),
	} {
		t.Run(name, func(t *testing.T) {
			got, err := decode(packedBy7z(t, data))
			require.NoError(t, err)
			require.True(t, bytes.Equal(data, got))
		})
	}
}

// 7z never writes the long length code, which Windows does.
func TestLongestMatch(t *testing.T) {
	stream := "1" + "10" + // the last block, with fixed codes
		"10010001" + // a
		"11000101" + strings.Repeat("1", 16) + "00000" + // 65,538 bytes from one back
		"0000000" // the end
	packed := make([]byte, (len(stream)+7)/8)
	for i, bit := range []byte(stream) {
		packed[i/8] |= (bit - '0') << (i % 8)
	}
	got, err := decode(packed)
	require.NoError(t, err)
	require.True(t, strings.Repeat("a", 65_539) == string(got))
}

func TestDamageIsAnErrorNotAPanic(t *testing.T) {
	packed := packedBy7z(t, bytes.Repeat(skewed(400), 2))
	refused := 0
	for at := range packed {
		_, err := decode(packed[:at])
		require.ErrorIs(t, err, io.ErrUnexpectedEOF, "cut at %d", at)
		for bit := range 8 {
			packed[at] ^= 1 << bit
			if _, err := decode(packed); err != nil {
				refused++
			}
			packed[at] ^= 1 << bit
		}
	}
	require.Positive(t, refused)
}
