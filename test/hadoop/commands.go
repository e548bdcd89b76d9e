package hadoop

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Put creates or overwrites a file with mode 644, and its parents with 755.
func (c *Cluster) Put(t testing.TB, path string, data []byte) {
	t.Helper()
	local := filepath.Join(t.TempDir(), "data")
	require.NoError(t, os.WriteFile(local, data, 0o600))
	c.Upload(t, local, path)
	require.NoError(t, os.Remove(local))
}

// Upload copies a local file or directory in, as "hdfs dfs -put -f" does.
func (c *Cluster) Upload(t testing.TB, local, path string) {
	t.Helper()
	c.run(t, "put", absolute(t, local), path)
}

// Download copies a file or directory out, as "hdfs dfs -get" does.
func (c *Cluster) Download(t testing.TB, path, local string) {
	t.Helper()
	c.run(t, "get", path, absolute(t, local))
}

// Fill writes count files of size bytes below dir, a thousand to a subdirectory. File 1234 is
// "001/0001234", and holds that name over and over.
func (c *Cluster) Fill(t testing.TB, dir string, count, size int) {
	t.Helper()
	c.run(t, "fill", dir, strconv.Itoa(count), strconv.Itoa(size))
}

// Append adds text to a file.
func (c *Cluster) Append(t testing.TB, path, text string) {
	t.Helper()
	c.run(t, "append", path, text)
}

// StartWriting creates a file, or appends to it, and flushes text. The file stays open until finish adds the rest.
func (c *Cluster) StartWriting(t testing.TB, path, text string) (finish func(rest string)) {
	t.Helper()
	c.run(t, "start-writing", path, text)
	return func(rest string) { c.run(t, "finish-writing", path, rest) }
}

// Touch sets the modification time.
func (c *Cluster) Touch(t testing.TB, path string, to time.Time) {
	t.Helper()
	c.run(t, "touch", path, strconv.FormatInt(to.UnixMilli(), 10))
}

// Mkdir creates a directory and its parents.
func (c *Cluster) Mkdir(t testing.TB, path string) {
	t.Helper()
	c.run(t, "mkdir", path)
}

// Chmod sets the permission bits.
func (c *Cluster) Chmod(t testing.TB, path string, mode fs.FileMode) {
	t.Helper()
	c.run(t, "chmod", path, strconv.FormatUint(uint64(mode.Perm()), 8))
}

// Chown sets the owner.
func (c *Cluster) Chown(t testing.TB, path, user string) {
	t.Helper()
	c.run(t, "chown", path, user)
}

// AddACL adds entries such as "user:bob:r--".
func (c *Cluster) AddACL(t testing.TB, path, entries string) {
	t.Helper()
	c.run(t, "acl", path, entries)
}

// Delete removes a file or a whole directory.
func (c *Cluster) Delete(t testing.TB, path string) {
	t.Helper()
	c.run(t, "delete", path)
}

// Corrupt flips a bit at offset in each DataNode's copy of the block that holds exactly these bytes.
func (c *Cluster) Corrupt(t testing.TB, block []byte, offset int) {
	t.Helper()
	copies, err := filepath.Glob(filepath.Join(c.home, "dfs/data/*/current/*/current/finalized/*/*/blk_*[0-9]"))
	require.NoError(t, err)
	damaged, found := bytes.Clone(block), false
	damaged[offset] ^= 1
	for _, name := range copies {
		if data, _ := os.ReadFile(name); bytes.Equal(data, block) { // A DataNode may be deleting another block.
			require.NoError(t, os.WriteFile(name, damaged, 0o600))
			found = true
		}
	}
	require.True(t, found, "no DataNode has that block")
}

// ErasureCode sets the policy of a directory's new files. The smallest, "XOR-2-1-1024k", needs three DataNodes.
func (c *Cluster) ErasureCode(t testing.TB, dir, policy string) {
	t.Helper()
	c.run(t, "erasure-code", dir, policy)
}

// Encrypt makes an empty directory an encryption zone, whose key is 16 zero bytes. The cluster has
// no KMS: from now on it sends clients to kms, a URI like kms://http@host:port/kms. Not for HA mode.
func (c *Cluster) Encrypt(t testing.TB, dir, kms string) {
	t.Helper()
	c.run(t, "encrypt", dir, kms)
}

// Failover makes one NameNode of an HA pair, 0 or 1, active, and the other standby if it still runs.
func (c *Cluster) Failover(t testing.TB, to int) {
	t.Helper()
	c.run(t, "activate", strconv.Itoa(to))
}

// Observe makes a standby NameNode an observer, which answers reads from a state that may be a minute old.
func (c *Cluster) Observe(t testing.TB, nameNode int) {
	t.Helper()
	c.run(t, "observe", strconv.Itoa(nameNode))
}

// StopNameNode shuts a NameNode down. It cannot be started again.
func (c *Cluster) StopNameNode(t testing.TB, nameNode int) {
	t.Helper()
	c.run(t, "stop-namenode", strconv.Itoa(nameNode))
}

// DelegationToken returns a new token of the superuser, as WebHDFS takes it. Kerberos mode only.
func (c *Cluster) DelegationToken(t testing.TB) string {
	t.Helper()
	return c.run(t, "token")
}

// DelegationTokens counts the tokens that the NameNode holds. Kerberos mode only.
func (c *Cluster) DelegationTokens(t testing.TB) int {
	t.Helper()
	count, err := strconv.Atoi(c.run(t, "count-tokens"))
	require.NoError(t, err)
	return count
}

// FSDownload times YARN's localiser as it copies a file or directory, or unpacks a .tar.gz, into dir, which must not exist.
// The JVM is the cluster's, so it is warm after the first call, as a NodeManager's would be.
func (c *Cluster) FSDownload(t testing.TB, path, dir string) time.Duration {
	t.Helper()
	require.True(t, c.options.Benchmark, "without Options.Benchmark, Hadoop is slower than it really is")
	nanoseconds, err := strconv.ParseInt(c.run(t, "download", path, absolute(t, dir)), 10, 64)
	require.NoError(t, err)
	return time.Duration(nanoseconds)
}

func absolute(t testing.TB, local string) string {
	t.Helper()
	path, err := filepath.Abs(local)
	require.NoError(t, err)
	return path
}
