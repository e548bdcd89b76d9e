package peer

import (
	"bytes"
	"io"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/download"
)

func FuzzAnswer(f *testing.F) {
	end := ending{hash: download.Hash{1, 2, 3}, final: true}.frame()
	good := slices.Concat(newFrame(frameWait, make([]byte, waitSize)), newFrame(frameData, []byte("some")), newFrame(frameData, []byte("more")), end)
	for _, seed := range [][]byte{good, good[:20], good[:len(good)-1], end, newFrame(frameAgain, nil), newFrame(frameGone, nil), newFrame(frameData, nil), []byte("D\xff\xff\xff\xffx")} {
		f.Add(seed, uint16(8))
		f.Add(seed, uint16(7))
	}
	f.Fuzz(func(t *testing.T, frames []byte, room uint16) {
		read := func(from io.Reader) (*answer, []byte, error) {
			a := &answer{frames: from, room: int64(room), waited: func(uint64) {}}
			data, err := io.ReadAll(a)
			return a, data, err
		}
		a, data, err := read(bytes.NewReader(frames))
		require.LessOrEqual(t, len(data), int(room))
		if bytes.Equal(frames, good) && room == 8 {
			require.NoError(t, err)
			require.Equal(t, "somemore", string(data))
		}
		if err == nil {
			require.True(t, bytes.Contains(frames, a.ending.frame()[:headerSize+endSize-1]), "only a whole frameEnd ends an answer well")
		}
		// However the network cuts it up.
		again, sameData, sameErr := read(iotest.DataErrReader(iotest.OneByteReader(bytes.NewReader(frames))))
		require.Equal(t, data, sameData)
		require.Equal(t, err, sameErr)
		require.Equal(t, a.ending, again.ending)
	})
}

func FuzzSummary(f *testing.F) {
	for _, seed := range []string{`{"size":5,"digest":"d"}`, `{"size":-1,"digest":"d"}`, `{"size":9223372036854775807,"digest":"d"}`, `{"size":5}`, `null`, ``} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		if summary, err := parseSummary(text); err != nil {
			require.ErrorIs(t, err, errMalformed)
		} else {
			require.True(t, summary.Size >= 0 && summary.Size <= maxSize && summary.Digest != "", "%+v", summary)
		}
	})
}
