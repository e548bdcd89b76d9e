package inflate

import (
	"bufio"
	"bytes"
	"compress/flate"
	"compress/gzip"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

func sample(random *rand.Rand, size int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(random.IntN(1 + i%200))
	}
	return data
}

func TestReaderStopsAtTheEndOfItsStream(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	r := NewReader()
	for _, level := range []int{flate.NoCompression, flate.HuffmanOnly, flate.BestSpeed} {
		for _, size := range []int{0, 1, 2, 3, 7, 9, 300, 5000, 70_000} {
			data := sample(random, size)
			var packed bytes.Buffer
			w, err := flate.NewWriter(&packed, level)
			require.NoError(t, err)
			_, err = w.Write(data)
			require.NoError(t, err)
			require.NoError(t, w.Close())
			const after = "what follows the stream"
			packed.WriteString(after)

			for _, buffer := range []int{16, 17, 23, 100, 1 << 17} {
				src := bufio.NewReaderSize(bytes.NewReader(packed.Bytes()), buffer)
				r.Reset(src)
				got, err := io.ReadAll(r)
				require.NoError(t, err)
				require.True(t, bytes.Equal(data, got), "level %d, size %d, buffer %d", level, size, buffer)
				rest, err := io.ReadAll(src)
				require.NoError(t, err)
				require.Equal(t, after, string(rest), "level %d, size %d, buffer %d", level, size, buffer)
			}
		}
	}
}

func gunzip(src io.Reader) ([]byte, error) {
	r := NewGzipReader(bufio.NewReaderSize(src, 64))
	return io.ReadAll(r)
}

func gzipOf(t *testing.T, header gzip.Header, data []byte) []byte {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	w.Header = header
	_, err := w.Write(data)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return packed.Bytes()
}

func TestGzipMembersAndHeaders(t *testing.T) {
	packed := gzipOf(t, gzip.Header{Name: strings.Repeat("n", 999), Comment: "c", Extra: make([]byte, 300)}, []byte("one "))
	packed = append(packed, gzipOf(t, gzip.Header{}, nil)...)
	packed = append(packed, gzipOf(t, gzip.Header{}, []byte("two"))...)
	got, err := gunzip(iotest.OneByteReader(bytes.NewReader(append(packed, "trailing"...))))
	require.NoError(t, err)
	require.Equal(t, "one two", string(got))
}

func TestDamagedGzipNeverGivesWrongBytes(t *testing.T) {
	data := sample(rand.New(rand.NewPCG(3, 4)), 1500)
	packed := gzipOf(t, gzip.Header{}, data)
	for at := 2; at < len(packed); at++ {
		_, err := gunzip(bytes.NewReader(packed[:at]))
		require.ErrorIs(t, err, io.ErrUnexpectedEOF, "cut at %d", at)

		packed[at] ^= 0x10
		got, err := gunzip(bytes.NewReader(packed))
		require.True(t, err != nil || bytes.Equal(data, got), "changed at %d", at)
		packed[at] ^= 0x10
	}
}
