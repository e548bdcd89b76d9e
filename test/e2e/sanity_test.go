//go:build e2e

package e2e

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/sandbox"
)

// TestCSISanity leaves out the cases that need CreateVolume, which a driver of inline volumes does not have.
func TestCSISanity(t *testing.T) {
	t.Parallel()
	w, dir := newWorld(t), t.TempDir()
	printed, err := sandbox.Run(sandbox.RepositoryPath("bin/csi-sanity"), "--csi.endpoint", "unix://"+w.CSISocket("n1"),
		"--csi.mountdir", filepath.Join(dir, "mount"), "--csi.stagingdir", filepath.Join(dir, "staging"),
		"--ginkgo.focus", "Identity Service|Node Service", "--ginkgo.skip", "should remove target path", "--ginkgo.no-color")
	require.NoError(t, err)
	assert.Contains(t, printed, "10 Passed | 0 Failed")
}
