//go:build bench

package bench

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/cloud"
	"github.com/jobcache/jobcache/test/sandbox"
)

// BenchmarkClouds fetches from the emulators, beside the vendors' Python clients.
func BenchmarkClouds(b *testing.B) {
	r, site := newRig(b), cloud.NewSite(b, sandbox.Address)
	data, err := os.ReadFile(input(b, "half.bin"))
	require.NoError(b, err)
	client := func(name string, args ...string) side {
		return r.peer(name, `"$@"`, append([]string{input(b, "kserve/bin/python"), sandbox.RepositoryPath("test/bench/clients.py")}, args...)...)
	}
	b.Run("gcs", func(*testing.B) {
		server := site.StartGCS()
		server.MakeBucket(b, "bench", false)
		server.Put(b, "bench", "model.bin", data)
		compare("GCS: one object of 1 GiB", rounds, r.ours(file("gs://bench/model.bin", r.secret(server.Secret()))),
			client("google-cloud-storage, 8 workers", "gcs", server.URL, "8"), client("google-cloud-storage, 1 stream", "gcs", server.URL, "1"))
	})
	b.Run("azure", func(*testing.B) {
		server := site.StartAzurite()
		server.MakeContainer(b, "bench")
		server.Put(b, "bench", "model.bin", data)
		compare("Azure: one blob of 1 GiB", rounds, r.ours(file("az://bench/model.bin", r.secret(server.Secret()))),
			client("azure-storage-blob, 8 threads", "azure", server.ConnectionString(), string(site.CA), "8"))
	})
	r.reportMemory()
}
