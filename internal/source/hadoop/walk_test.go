package hadoop

import (
	"context"
	"fmt"
	"io/fs"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/spill"
)

// failingOver has directories of files with ACLs below /top. Its NameNode stands down in the middle of one listing.
type failingOver struct {
	Protocol
	failed  atomic.Bool
	checked atomic.Int64
}

const walkedDirs, walkedFiles = 20, 2000

func (*failingOver) Close() error { return nil }

func (*failingOver) Stat(context.Context, string, string) (Status, error) {
	return Status{Mode: fs.ModeDir | 0o755}, nil
}

func (p *failingOver) CheckRead(context.Context, string, string, Status) error {
	p.checked.Add(1)
	return nil
}

func (p *failingOver) List(_ context.Context, nameNode, dir string, visit func(Status) error) error {
	count, child := walkedFiles, Status{Mode: 0o640, HasACL: true, Writer: WriterClosed}
	if dir == "/top" {
		count, child = walkedDirs, Status{Mode: fs.ModeDir | 0o755}
	}
	for i := range count {
		if i == walkedFiles/2 && !p.failed.Swap(true) {
			return Standby(nameNode)
		}
		child.Name = fmt.Sprintf("%05d", i)
		if err := visit(child); err != nil {
			return err
		}
	}
	return nil
}

func TestALongWalkListsEachFileOnceThroughAFailover(t *testing.T) {
	uri, _, err := source.ParseURI("hdfs://127.0.0.1:1/top", "")
	require.NoError(t, err)
	dir := spill.NewDir(t.TempDir(), 1<<30)
	cluster, err := NewCluster(source.Config{URI: uri, Spill: dir})
	require.NoError(t, err)
	protocol := &failingOver{}
	src := NewSource(cluster, protocol)
	defer src.Close()

	resolved, err := src.Resolve(t.Context(), func(string) bool { return true })
	require.NoError(t, err)
	assert.True(t, protocol.failed.Load())
	assert.Equal(t, walkedDirs*walkedFiles, resolved.Listing.Files)
	assert.EqualValues(t, walkedDirs*walkedFiles, protocol.checked.Load())
	resolved.Listing.Close()
	assert.Zero(t, dir.Used())
}
