//go:build bench

package bench

import (
	_ "embed"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/sandbox"
)

//go:embed ondemand.py
var readers string

const (
	latency = 30 * time.Millisecond
	// inputs has the local copies, on the filesystem of the node's cache.
	inputs = "/var/lib/bench-inputs"
	pages  = "/var/lib/jobcache/store-v1/entries"
)

// pager times readers of one item, and requires that each gives the same answer wherever it reads.
type pager struct {
	*rig
	// delay is added to each request that goes through front.
	delay   atomic.Int64
	answers map[string]string
}

func newPager(b *testing.B) *pager {
	p := &pager{rig: newRig(b), answers: map[string]string{}}
	p.delay.Store(int64(latency))
	p.OnNode(b, node, `rm -rf "$1"; mkdir "$1"`, inputs)
	b.Cleanup(func() { p.OnNode(b, node, `rm -rf "$1"`, inputs) })
	return p
}

func (p *pager) front(handler http.Handler) string {
	listener, err := net.Listen("tcp", sandbox.Address+":0")
	require.NoError(p.b, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		time.Sleep(time.Duration(p.delay.Load()))
		handler.ServeHTTP(w, r)
	})}
	go func() { _ = server.Serve(listener) }() // ends with Close
	p.b.Cleanup(func() { _ = server.Close() })
	return "http://" + listener.Addr().String()
}

// time runs setUp, drops the kernel's cache of every copy, and times a reader of ondemand.py.
func (p *pager) time(setUp, reader string, args ...string) time.Duration {
	return p.timeWarm(setUp+`
		sync -f /var/lib; "$1" -c "$3" drop `+pages+` `+inputs+` >/dev/null`, reader, args...)
}

// timeWarm is time with the kernel's cache left as it is.
func (p *pager) timeWarm(setUp, reader string, args ...string) time.Duration {
	printed := p.OnNode(p.b, node, "export AWS_EC2_METADATA_DISABLED=true\n"+setUp+"\n"+`"$@"`,
		append([]string{need.Program(p.b, "python3"), "-c", readers, reader}, args...)...)
	seconds, answer, _ := strings.Cut(printed, " ")
	if p.answers[reader] == "" {
		p.answers[reader] = answer
	}
	require.Equal(p.b, p.answers[reader], answer)
	return time.Duration(p.number(seconds) * float64(time.Second))
}

// ours reads through the volume of a new job, whose mount has nothing in the kernel's cache.
func (p *pager) ours(name, jobCache, reader string, cold bool) side {
	return side{name, func() time.Duration {
		if cold {
			p.empty()
		}
		pod := p.StartPod(p.b, sandbox.Pod(p.ns, p.name(), sandbox.Idle, sandbox.Use(jobCache), sandbox.At(node)))
		defer p.Delete(p.b, pod)
		return p.time("", reader, p.volumeOf(pod)+"/data")
	}}
}

func (r *rig) volumeOf(pod *corev1.Pod) string {
	return strings.TrimSpace(r.OnNode(r.b, node, `echo /var/lib/kubelet/pods/$1/volumes/kubernetes.io~csi/*/mount`, string(pod.UID)))
}

func (p *pager) rclone(origin, reader string, cold bool) side {
	return side{"rclone mount --vfs-cache-mode full", func() time.Duration {
		if cold {
			p.OnNode(p.b, node, `rm -rf "$1/rclone"`, inputs)
		}
		return p.time(`mkdir -p /tmp/rclone
			'`+need.Program(p.b, "rclone")+`' mount :http: /tmp/rclone --http-url `+origin+` --config /dev/null --read-only --vfs-cache-mode full --cache-dir `+inputs+`/rclone >&2 &
			trap 'kill $!; wait' EXIT
			until [ -e /tmp/rclone/data ]; do kill -0 $!; sleep 0.1; done`, reader, "/tmp/rclone/data")
	}}
}

func (p *pager) direct(name, reader string, args ...string) side {
	return side{name, func() time.Duration { return p.time("", reader, args...) }}
}

func onDemand(spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec {
	return withPolicy(spec, v1alpha1.OnDemand)
}

func BenchmarkOnDemandFile(b *testing.B) {
	p := newPager(b)
	const local = inputs + "/data"
	p.OnNode(b, node, `head -c 1G "$1" >"$2"; cp "$2" "$2.served"`, input(b, "model.bin"), local)
	p.origin.PutFile("data", p.NodeFile(node, "/tmp/served"))
	p.OnNode(b, node, `mv "$1.served" /tmp/served`, local) // out of reach of drop, so that the origin sends from memory
	b.Cleanup(func() { p.OnNode(b, node, "rm /tmp/served") })
	origin := p.front(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/" {
			_, _ = io.WriteString(w, `<html><a href="data">data</a></html>`)
		} else {
			p.origin.ServeHTTP(w, r)
		}
	}))
	name := p.jobCache(onDemand(file(origin+"/data", nil)))

	p.origin.SetRate(85e6)
	compare("On demand: 1 GiB in order, cold, with 30 ms and 85 MB/s per connection", rounds,
		p.ours("jobcache", name, "sequential", true), p.rclone(origin, "sequential", true))
	p.origin.SetRate(0)
	p.delay.Store(0)
	compare("On demand: 1 GiB in order, cold, with no delay or cap", rounds,
		p.ours("jobcache", name, "sequential", true), p.rclone(origin, "sequential", true))
	p.origin.ResetCounts()
	for _, c := range [][2]string{{"1 GiB in order", "sequential"}, {"10,000 random reads of 4 KiB", "scattered"}} {
		compare("On demand: "+c[0]+", warm", rounds,
			p.ours("jobcache", name, c[1], false), p.rclone(origin, c[1], false), p.direct("a local file", c[1], local))
	}
	require.Less(b, p.origin.Sent("data").Bytes, int64(1<<20), "the caches were not warm")
	p.reportMemory()
}

func BenchmarkOnDemandParquet(b *testing.B) {
	p := newPager(b)
	const local = inputs + "/table"
	p.time("", "make_table", local)
	server := p.startS3()
	parts, err := filepath.Glob(p.NodeFile(node, local) + "/*")
	require.NoError(b, err)
	size := 0
	for _, part := range parts {
		data, err := os.ReadFile(part)
		require.NoError(b, err)
		server.Put(b, "bench", "table/"+filepath.Base(part), data)
		size += len(data)
	}
	target, err := url.Parse(server.URL)
	require.NoError(b, err)
	keys, endpoint := server.Secret(), p.front(httputil.NewSingleHostReverseProxy(target))
	keys["AWS_ENDPOINT_URL"] = []byte(endpoint)
	name := p.jobCache(onDemand(file("s3://bench/table/", p.secret(keys))))

	first, second := p.ours("jobcache, first run", name, "query", true), p.ours("jobcache, second run", name, "query", false)
	first.run()
	compare(fmt.Sprintf("On demand: a selective pyarrow query over %d Parquet files of %d MB in all, on S3 with 30 ms per request", len(parts), size/1e6), rounds,
		second, first, p.direct("local files", "query", local),
		p.direct("S3 directly", "query", "bench/table", endpoint, string(keys["AWS_ACCESS_KEY_ID"]), string(keys["AWS_SECRET_ACCESS_KEY"])))
}

func BenchmarkOnDemandStart(b *testing.B) {
	r := newRig(b)
	sparse := filepath.Join(b.TempDir(), "sparse")
	require.NoError(b, os.WriteFile(sparse, nil, 0o600))
	require.NoError(b, os.Truncate(sparse, 100<<30))
	small := sandbox.Use(r.smallFiles(1))
	warm := side{"warm, 4 KiB", func() time.Duration { return r.podStart(sandbox.At(node), small) }}
	warm.run()
	compare("A pod, from its creation to its first instruction", 7, warm, side{"cold, 100 GiB on demand", func() time.Duration {
		return r.podStart(sandbox.At(node), sandbox.Use(r.jobCache(onDemand(file(r.origin.PutFile(r.name(), sparse), nil)))))
	}})
}
