//go:build bench

package bench

import (
	"bytes"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/test/hadoop"
	"github.com/jobcache/jobcache/test/s3server"
	"github.com/jobcache/jobcache/test/sandbox"
)

func (r *rig) startS3() *s3server.Server {
	server := s3server.Start(r.b, s3server.Options{Host: sandbox.Address})
	server.MakeBucket(r.b, "bench")
	return server
}

// putSmall puts count objects of size bytes under small/, a thousand to a directory.
func (r *rig) putSmall(server *s3server.Server, count, size int) {
	var group errgroup.Group
	group.SetLimit(16)
	for i := range count {
		group.Go(func() error {
			key := fmt.Sprintf("small/%03d/part-%06d.parquet", i/1000, i)
			data := bytes.Repeat([]byte(key), size/len(key)+1)[:size]
			_, err := server.Admin.PutObject(r.b.Context(), "bench", key, bytes.NewReader(data), int64(size), minio.PutObjectOptions{DisableContentSha256: true})
			return err
		})
	}
	require.NoError(r.b, group.Wait())
}

// exportKeys begins a script whose first three arguments are the keys and the endpoint.
const exportKeys = `export AWS_ACCESS_KEY_ID=$1 AWS_SECRET_ACCESS_KEY=$2 AWS_ENDPOINT_URL=$3 AWS_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true; shift 3; `

func BenchmarkS3(b *testing.B) {
	r := newRig(b)
	server := r.startS3()
	keys := server.Secret()
	secret := r.secret(keys)
	peer := func(name, script string, args ...string) side {
		return r.peer(name, exportKeys+script,
			append([]string{string(keys["AWS_ACCESS_KEY_ID"]), string(keys["AWS_SECRET_ACCESS_KEY"]), server.URL}, args...)...)
	}
	s5cmd := func(from string) side {
		return peer("s5cmd", `s5cmd --log error --endpoint-url "$AWS_ENDPOINT_URL" cp "$1" .`, from)
	}
	kserve := func(from string) side {
		return peer("KServe's storage initializer", `"$1" -c 'import sys, kserve_storage; kserve_storage.Storage.download(sys.argv[1], ".")' "$2"`,
			input(b, "kserve/bin/python"), from)
	}
	b.Run("object", func(*testing.B) {
		_, err := server.Admin.FPutObject(b.Context(), "bench", "model.bin", input(b, "model.bin"), minio.PutObjectOptions{DisableContentSha256: true})
		require.NoError(b, err)
		compare("S3: one object of 2 GiB", rounds,
			r.ours(file("s3://bench/model.bin", secret)), s5cmd("s3://bench/model.bin"), kserve("s3://bench/model.bin"), r.diskLimit())
	})
	b.Run("small", func(*testing.B) {
		r.putSmall(server, 10_000, 16<<10)
		// The peers list for themselves, so here our time includes the check of the source.
		compare("S3: 10,000 objects of 16 KiB", rounds,
			r.oursWithCheck(file("s3://bench/small/", secret)), s5cmd("s3://bench/small/*"), kserve("s3://bench/small/"))
	})
	r.reportMemory()
}

func BenchmarkLargeDirectory(b *testing.B) {
	r := newRig(b)
	server := r.startS3()
	const count = 100_000
	r.putSmall(server, count, 256)
	name := r.jobCache(file("s3://bench/small/", r.secret(server.Secret())))
	started := time.Now()
	pod := sandbox.Pod(r.ns, r.name(), "find /jobcache/data/ -type f | wc -l", sandbox.Use(name), sandbox.At(node))
	require.InDelta(b, count, r.number(r.RunPod(b, pod)), 0)
	fmt.Printf("\nS3: a directory of %d files was pinned, fetched and counted by a pod in %.0f s\n", count, time.Since(started).Seconds())
	r.reportMemory()
	r.Delete(b, pod)
}

func BenchmarkHDFS(b *testing.B) {
	r := newRig(b)
	hdfs := hadoop.Start(b, hadoop.Options{Bind: sandbox.Address, Benchmark: true})
	for _, name := range []string{"model.bin", "env.tar.gz"} {
		hdfs.Upload(b, input(b, name), "/"+name)
	}
	// Java resolves links, and so cannot write to a node's filesystem from outside. The machine's is no slower.
	local := b.TempDir()
	into := local + "/download"
	flush := func() time.Duration {
		started := time.Now()
		_, err := sandbox.Run("sync", "-f", local)
		require.NoError(b, err)
		return time.Since(started)
	}
	fsDownload := func(path string) side {
		return side{"Hadoop's FSDownload, warm JVM", func() time.Duration {
			flush()
			took := hdfs.FSDownload(b, path, into) + flush()
			require.NoError(b, os.RemoveAll(into))
			return took
		}}
	}
	fsDownload("/model.bin").run()
	b.Run("file", func(*testing.B) {
		compare("HDFS: one file of 2 GiB", rounds, r.ours(file(hdfs.URI("hdfs", "/model.bin"), nil)), fsDownload("/model.bin"), r.diskLimit())
	})
	b.Run("archive", func(*testing.B) {
		compare("HDFS: the conda environment, as .tar.gz", rounds, r.ours(archive(hdfs.URI("hdfs", "/env.tar.gz"))), fsDownload("/env.tar.gz"))
	})
	r.reportMemory()
}
