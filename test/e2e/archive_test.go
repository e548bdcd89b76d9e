//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/sandbox"
)

// treeDigest is a script that prints one digest of all the names, bytes, links and files' mtimes under the current directory.
const treeDigest = `export LC_ALL=C; {
	find . | sort
	find . -type f -exec sha256sum {} + | sort
	find . -type f -exec stat -c '%n %Y' {} + | sort
	find . -type l -exec readlink {} \; | sort
} | sha256sum`

// packedTree returns a .tar.gz by GNU tar, and the treeDigest of what GNU tar unpacks from it.
func packedTree(t *testing.T, fileCount int) (archive []byte, digest string) {
	t.Helper()
	dir := t.TempDir()
	for i := range fileCount {
		name := filepath.Join(dir, "in", fmt.Sprintf("lib/package %d/module-%d.py", i%17, i))
		require.NoError(t, os.MkdirAll(filepath.Dir(name), 0o700))
		require.NoError(t, os.WriteFile(name, noise(byte(i), i*7%5000), 0o600))
	}
	digest, err := sandbox.Run("bash", "-ec", `cd "$1"
		mkdir in/bin in/empty out
		printf '#!/bin/sh\necho hello\n' >in/bin/hello
		ln in/bin/hello in/bin/hard
		ln -s bin/hello in/link
		ln -s /etc/passwd in/absolute
		touch -d 2001-02-03 in/bin/hello
		tar -czf archive -C in .
		tar -xzf archive -C out
		cd out; `+treeDigest, "bash", dir)
	require.NoError(t, err)
	archive, err = os.ReadFile(filepath.Join(dir, "archive"))
	require.NoError(t, err)
	return archive, digest
}
