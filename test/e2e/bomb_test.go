//go:build e2e

package e2e

import (
	"archive/tar"
	"bytes"
	"fmt"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/test/sandbox"
)

// zeros returns a small .tar.zst of count files, each of size zeros.
func zeros(t *testing.T, count, size int) []byte {
	t.Helper()
	var packed bytes.Buffer
	compressed, err := zstd.NewWriter(&packed, zstd.WithEncoderLevel(zstd.SpeedFastest))
	require.NoError(t, err)
	archive, data := tar.NewWriter(compressed), make([]byte, size)
	for i := 0; i < count && err == nil; i++ {
		if err = archive.WriteHeader(&tar.Header{Name: fmt.Sprint(i/1000, "/", i), Size: int64(size)}); err == nil {
			_, err = archive.Write(data)
		}
	}
	require.NoError(t, err)
	require.NoError(t, archive.Close())
	require.NoError(t, compressed.Close())
	return packed.Bytes()
}

// refusesBomb shows that a node refuses an archive, in little memory, while its other pods start. It returns the message.
func (w *world) refusesBomb(node string, archive []byte) string {
	w.t.Helper()
	jc := w.jobCache("bomb", withArchives(files(), w.origin.Put("bomb", archive)))
	w.jobCache("harmless", files(w.origin.Put("harmless", []byte("served"))))
	pod := w.pod("bomb", "bomb", "true", sandbox.At(node))
	w.Create(w.t, pod)
	assert.Equal(w.t, "served", w.run("beside", "harmless", "cat /jobcache/harmless", sandbox.At(node)))
	w.WaitEvent(w.t, pod, "TooLarge")
	message := w.waitReason(jc, v1alpha1.ConditionReady, "TooLarge")
	assert.Less(w.t, w.PeakMiB(w.t, w.Agent(w.t, node)), 256.0)
	w.Delete(w.t, pod)
	return message
}

func TestArchiveWithTooManyFilesIsRefused(t *testing.T) {
	t.Parallel()
	assert.Regexp(t, `more than 1,?000,?000`, newWorld(t).refusesBomb("n2", zeros(t, content.MaxFiles+1, 0)))
}
