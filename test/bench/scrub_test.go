//go:build bench

package bench

import (
	_ "embed"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/sandbox"
)

//go:embed scrub.py
var directReader string

// BenchmarkScrub reads one entry through a pod's volume, with and without a check of another entry on the same disk.
func BenchmarkScrub(b *testing.B) {
	r := newRig(b)
	python, large := need.Program(b, "python3"), input(b, "model.bin")
	info, err := os.Stat(large)
	require.NoError(b, err)
	start := func(name string) (volume string) {
		use := sandbox.Use(r.jobCache(file(r.origin.PutFile(name, input(b, name)), nil)))
		return r.volumeOf(r.StartPod(b, sandbox.Pod(r.ns, r.name(), sandbox.Idle, use, sandbox.At(node))))
	}
	start("model.bin")
	data := start("tenth.bin") + "/data"
	r.OnNode(b, node, "sync -f /var/lib")

	// Each reader has its times without a check, and then those with one.
	readers := []struct {
		title, order, size, count string
		times                     [2][]time.Duration
	}{
		{title: "4 GiB in order, in direct reads of 1 MiB", order: "sequential", size: "1048576", count: "4096"},
		{title: "100,000 random direct reads of 4 KiB", order: "random", size: "4096", count: "100000"},
	}
	scrubbed := func() float64 { return r.Metrics(b, r.Agent(b, node)).Sum("jobcache_scrubbed_bytes_total") }
	var checked float64
	for range rounds {
		for turn, checking := range []bool{false, true} {
			r.restartAgent(checking, info.Size())
			for i := range readers {
				reader, before := &readers[i], scrubbed()
				seconds := r.number(r.OnNode(b, node, `"$@"`, python, "-c", directReader, data, reader.order, reader.size, reader.count))
				reader.times[turn] = append(reader.times[turn], time.Duration(seconds*float64(time.Second)))
				after := scrubbed()
				require.Equal(b, checking, after > before, "whether a check ran during the reads")
				require.Less(b, after, float64(info.Size()), "the check ended before the reads did")
				checked += after - before
			}
		}
	}
	for _, reader := range readers {
		printTimes("A pod's "+reader.title, []side{{name: "no check"}, {name: "while 2 GiB are checked"}}, reader.times[:])
	}
	fmt.Printf("the checks read %.0f MiB during those reads\n", checked/(1<<20))
}

// restartAgent ends any check. If due is set, the new agent at once checks the entry whose file has that size.
// The time of an entry's manifest is that of its last check.
func (r *rig) restartAgent(due bool, size int64) {
	lastCheck := time.Now()
	if due {
		lastCheck = lastCheck.AddDate(-1, 0, 0)
	}
	r.OnNode(r.b, node, `touch -c -d "@$3" "$(find "$1"/*/data -size "$2c" -printf %h)/meta/manifest.jsonl"`,
		pages, fmt.Sprint(size), fmt.Sprint(lastCheck.Unix()))
	r.Delete(r.b, r.Agent(r.b, node))
	r.Agent(r.b, node)
}
