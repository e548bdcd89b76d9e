package ondemand_test

import (
	"bytes"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/need"
)

func impatient(config *agentConfig) { config.Patience = 4 * time.Second }

func TestAFileCanBeReadMappedAndRunByAnyone(t *testing.T) {
	n := newNode(t)
	program, err := os.ReadFile(need.Program(t, "cat"))
	require.NoError(t, err)
	n.pin("cat", n.origin.Put("cat", program))
	data := n.serve(3*mib + 17)
	cat, table := n.publish("one", "cat"), n.publish("two", "table")
	assert.Zero(t, n.origin.Sent(""), "a pod starts with nothing fetched")

	// A shell runs it. Until exec returns, Go cannot collect garbage, and the origin in this process might wait for that.
	run := exec.Command("bash", "-c", `exec -a cat "$0" "$1"`, cat, table)
	run.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 4321, Gid: 4321}}
	printed, err := run.Output()
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, printed))

	file, err := os.Open(table)
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
	mapped, err := unix.Mmap(int(file.Fd()), 0, len(data), unix.PROT_READ, unix.MAP_SHARED)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, mapped))
	require.NoError(t, unix.Munmap(mapped))
	assert.ErrorIs(t, os.WriteFile(table, nil, 0), unix.EROFS)
	assert.EqualValues(t, len(data), n.origin.Sent("table").Bytes)
}

func TestADirectoryIsListedWithNoSourceAndNoController(t *testing.T) {
	n := newNode(t)
	want := map[string]int64{"a.b": 1, "a/b": 5 << 40, "a/c d/é": 0, "a0": 7}
	for i := range 3000 {
		want[fmt.Sprintf("many/part-%d", i)] = int64(i)
	}
	it := item{Item: content.Item{Name: "data", Entry: content.Entry{Key: content.KeyOf("dir"), Kind: content.Directory, Size: 6 << 40, OnDemand: true}}}
	for path, size := range want {
		it.blobs = append(it.blobs, content.Blob{Path: path, Size: size, ModTime: 1e9})
	}
	n.locked(func() { n.items["dir"] = it })
	root := n.publish("pod", "dir")
	n.locked(func() { n.down = true })
	n.restartAgent()

	found, inodes := map[string]int64{}, map[uint64]bool{}
	require.NoError(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			found[path[len(root)+1:]], inodes[info.Sys().(*syscall.Stat_t).Ino] = info.Size(), true
			assert.Equal(t, "-rwxr-xr-x 1000000000", fmt.Sprint(info.Mode(), " ", info.ModTime().Unix()))
		}
		return err
	}))
	assert.Equal(t, want, found)
	assert.Len(t, inodes, len(want))
	assert.NoFileExists(t, root+"/a/absent")
	require.NoError(t, unix.Statfs(root, &unix.Statfs_t{}))
}

func TestALittleOfAHugeFileCostsLittleAndThenNothing(t *testing.T) {
	n := newNode(t)
	sparse := filepath.Join(t.TempDir(), "sparse")
	require.NoError(t, os.WriteFile(sparse, nil, 0o600))
	require.NoError(t, os.Truncate(sparse, 100<<30))
	n.pin("huge", n.origin.PutFile("huge", sparse))
	job := func(pod string) {
		path := n.publish(pod, "huge")
		read, err := exec.Command("dd", "if="+path, "bs=64K", "skip=800000", "count=32", "status=none").Output()
		require.NoError(t, err)
		assert.Len(t, read, 2*mib)
		// This read follows what the kernel has asked for ahead of dd. The job ends once all of that has come.
		_, err = readAt(path, 800000*64<<10, 1)
		require.NoError(t, err)
		n.waitCalls("ondemand.(*view)", 0)
		n.waitCalls("download.(*PageReader)", 0)
		n.unpublish(pod)
	}
	job("first")
	assert.Less(t, n.origin.Sent("huge").Bytes, int64(16*mib))
	before := n.origin.Sent("huge")
	job("second")
	assert.Equal(t, before, n.origin.Sent("huge"))
	n.waitHolds(n.keeper, 0)
	n.waitHolds(n.agent, 0)
}

func TestOnlySequentialReadsGetReadAhead(t *testing.T) {
	n := newNode(t)
	data := n.serve(48 * mib)
	path := n.publish("pod", "table")
	for _, page := range []int{40, 46, 43} {
		n.requireRead(path, data, page*mib+4096, 4096)
	}
	n.waitPages(3)
	n.requireRead(path, data, 43*mib, 3*4096)
	assert.EqualValues(t, 3*mib, n.origin.Sent("table").Bytes)
	assert.Equal(t, map[string]float64{
		"jobcache_requested_external_bytes_total": 3 * 4096, "jobcache_read_cache_bytes_total": 3 * 4096,
		"jobcache_read_external_bytes_total": 3 * mib, "jobcache_hit_ratio": 0.5,
	}, n.call(command{}).Metrics)

	n.origin.ResetCounts()
	n.requireRead(path, data, 0, 16*mib)
	n.waitPages(3 + 28)
	assert.Less(t, n.origin.Sent("table").Requests, int64(20), "pages are fetched several to a request")
	hits := n.call(command{}).Metrics["jobcache_read_cache_bytes_total"]
	n.requireRead(path, data, 16*mib, 4*mib)
	assert.InDelta(t, hits, n.call(command{}).Metrics["jobcache_read_cache_bytes_total"], 0, "what was read ahead was not cached before")
}

func TestMissesOnAPageAreMerged(t *testing.T) {
	n := newNode(t)
	data := n.serve(4 * mib)
	path := n.publish("pod", "table")
	gate := n.origin.Hold("table", 1)
	var readers sync.WaitGroup
	for i := range 16 {
		readers.Go(func() { n.requireRead(path, data, mib+i*50_000, 100) })
	}
	n.waitCalls("(*view).copyPart(", 16)
	gate.Release()
	readers.Wait()
	assert.EqualValues(t, 1, n.origin.Sent("table").Requests)
}

func TestAChangedSourceGivesEIOAndNeverItsNewBytes(t *testing.T) {
	n := newNode(t)
	data := n.serve(4 * mib)
	path := n.publish("pod", "table")
	n.requireRead(path, data, 0, 100)
	n.origin.Put("table", noise(99, len(data)))

	_, err := readWith(0, path, 3*mib, 100)
	require.ErrorIs(t, err, unix.EIO)
	assert.Contains(t, n.waitTold("pod", fault.SourceChanged), `item "data": the source has changed`)
	n.requireRead(path, data, 200, 100)
}

func TestASilentSourceGivesEIOAndHoldsUpNoUnpublish(t *testing.T) {
	n := newNode(t, impatient)
	data := n.serve(4 * mib)
	leaving, staying := n.publish("a.leaving", "table"), n.publish("a.staying", "table")
	gate := n.origin.Hold("table", mib/2)
	failed := make(chan error)
	go func() {
		_, err := readAt(leaving, 0, 100)
		failed <- err
	}()
	<-gate.Reached()
	n.unpublish("a.leaving")
	require.ErrorIs(t, <-failed, unix.EIO, "half a page is not served")
	assert.Contains(t, n.waitTold("a.staying", fault.SourceUnavailable), "sent nothing, or next to nothing")

	gate.Release()
	require.Eventually(t, func() bool {
		got, err := readAt(staying, 0, mib)
		return err == nil && bytes.Equal(data[:mib], got)
	}, deadline, 100*time.Millisecond)
}

func TestADripGivesEIO(t *testing.T) {
	n := newNode(t, impatient)
	n.serve(mib)
	path := n.publish("pod", "table")
	n.origin.SetRate(100)
	failed := make(chan error, 1)
	go func() {
		_, err := readAt(path, 0, 100)
		failed <- err
	}()
	assert.Contains(t, n.waitTold("pod", fault.SourceUnavailable), "sent nothing, or next to nothing")
	assert.ErrorIs(t, <-failed, unix.EIO)
	assert.Positive(t, n.origin.Sent("table").Bytes)
}

func TestAPassingFailureIsOnlyAPause(t *testing.T) {
	n := newNode(t)
	data := n.serve(mib)
	path := n.publish("pod", "table")
	n.origin.ForceStatus("table", http.StatusServiceUnavailable)
	var reader sync.WaitGroup
	reader.Go(func() { n.requireRead(path, data, 0, 100) })
	require.Eventually(t, func() bool { return n.origin.Sent("table").Requests > 1 }, deadline, 10*time.Millisecond)
	n.origin.ForceStatus("table", 0)
	reader.Wait()
}

func TestCredentialsAreThoseOfALivePodOfTheSameTenant(t *testing.T) {
	n := newNode(t)
	data := n.serve(8 * mib)
	rotate := func(token string) {
		n.origin.RequireToken(token)
		n.locked(func() { n.tokens["a"] = token })
	}
	rotate("old")
	first, second, stranger := n.publish("a.1", "table"), n.publish("a.2", "table"), n.publish("b.1", "table")
	n.requireRead(first, data, 0, 100)

	n.locked(func() { n.ended["a.1"] = true })
	rotate("new")
	n.requireRead(second, data, 2*mib, 100)

	_, err := readAt(stranger, 4*mib, 100)
	require.ErrorIs(t, err, unix.EIO)
	n.waitTold("b.1", fault.AccessDenied)
	n.unpublish("a.1")
	n.requireRead(second, data, 4*mib, 100)
	n.locked(func() { assert.Len(t, n.failures, 1, "one tenant's failure is not the other's") })
}

func TestOtherJobsBadSecretsFailNoRead(t *testing.T) {
	n := newNode(t)
	data := n.serve(4 * mib)
	n.origin.RequireToken("good")
	var path string
	for i, token := range []string{"bad", "bad", "expired", "good", "worse"} {
		pod := fmt.Sprint("a.", i)
		n.locked(func() { n.tokens[pod] = token })
		path = n.publish(pod, "table")
	}
	n.requireRead(path, data, 0, 100)
	n.origin.ResetCounts()
	n.requireRead(path, data, 2*mib, 100)
	assert.EqualValues(t, 1, n.origin.Sent("table").Requests, "the good one is kept")
}

func TestWithNoRoomReadsPassThrough(t *testing.T) {
	n := newNode(t, func(config *agentConfig) { config.MinFree = 1 << 50 })
	data := n.serve(12 * mib)
	got, err := os.ReadFile(n.publish("pod", "table"))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, got))
	assert.Empty(t, n.waitPages(0))
	assert.Less(t, n.origin.Sent("table").Bytes, int64(2*len(data)))
}
