//go:build e2e

package e2e

import (
	"archive/zip"
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// windowsZip stores these names as they are, with no UTF-8 flag. Each file holds one line.
func windowsZip(t *testing.T, names ...string) []byte {
	var out bytes.Buffer
	packer := zip.NewWriter(&out)
	for _, name := range names {
		body, err := packer.CreateHeader(&zip.FileHeader{Name: name, NonUTF8: true})
		require.NoError(t, err)
		_, err = body.Write([]byte("line\n"))
		require.NoError(t, err)
	}
	require.NoError(t, packer.Close())
	return out.Bytes()
}

func TestDesktopArchivesAndEditableCopies(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t)
	spec := withArchives(
		files(w.origin.Put("eager.ini", []byte("line\n")), w.origin.Put("lazy.ini", []byte("line\n"))),
		w.origin.Put("western", windowsZip(t, "R\x82sum\x82/Gr\x94\xe1e.txt")),
		w.origin.Put("gbk", windowsZip(t, "\xd2\xf4\xc6\xb5/1.wav", "\xd2\xf4\xc6\xb5/\xb2\xe2\xca\xd4.wav")),
		w.origin.Put("finder", windowsZip(t, "tool/tool", ".DS_Store", "__MACOSX/tool/._tool")),
	)
	spec.Files[1].FetchPolicy = v1alpha1.OnDemand
	spec.Archives[2].StripComponents = 1
	w.jobCache("desktop", spec)

	colliding := withArchives(files(), w.origin.Put("colliding", windowsZip(t, "a/x", "b/x")))
	colliding.Archives[0].StripComponents = 1
	w.jobCache("colliding", colliding)
	refused := w.pod("refused", "colliding", "true")
	w.Create(t, refused)

	scratch := sandbox.Volume("scratch", "/scratch", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	assert.Equal(t, "line\n1\n2\ntool\nedited\n", w.run("editor", "desktop", `set -e; cd /jobcache
		cat western/Résumé/Größe.txt; ls gbk | wc -l; ls gbk/* | wc -l; ls -A finder
		cp -r /jobcache /scratch/copy; cd /scratch/copy
		for file in eager.ini lazy.ini finder/tool finder/new western/Résumé/Größe.txt; do echo >>"$file"; done
		echo edited`, sandbox.Restricted(54321), scratch))
	w.WaitEvent(t, refused, "would be unpacked to the same path")
}
