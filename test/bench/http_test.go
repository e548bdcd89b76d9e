//go:build bench

package bench

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const rounds = 3

func BenchmarkFile(b *testing.B) {
	r := newRig(b)
	uri := r.origin.PutFile("model.bin", input(b, "model.bin"))
	r.origin.SetRate(85e6)
	compare("2 GiB file, 85 MB/s per connection", rounds, r.ours(file(uri, nil)),
		r.peer("curl", `curl -fsSO "$1"`, uri),
		r.peer("aria2c -x16", `aria2c --quiet -x16 -s16 --file-allocation=falloc "$1"`, uri),
		r.diskLimit())
	r.reportMemory()
}

func BenchmarkArchive(b *testing.B) {
	r := newRig(b)
	size, err := os.ReadFile(input(b, "env.size"))
	require.NoError(b, err)
	title := "Conda environment of " + strings.TrimSpace(string(size)) + ", as "
	serve := func(name string) string { return r.origin.PutFile(name, input(b, name)) }
	gz, zip, zst := serve("env.tar.gz"), serve("env.zip"), serve("env.tar.zst")

	compare(title+".tar.gz", rounds, r.ours(archive(gz)),
		r.peer("curl | tar xz", `curl -fsS "$1" | tar xz`, gz),
		r.peer("curl | igzip -d | tar x", `curl -fsS "$1" | igzip -d | tar x`, gz))
	compare(title+".zip", rounds, r.ours(archive(zip)),
		r.peer("curl, then unzip", `curl -fsSO "$1"; unzip -q env.zip; rm env.zip`, zip))
	compare(title+".tar.zst", rounds, r.ours(archive(zst)),
		r.peer("curl | zstd -d | tar x", `curl -fsS "$1" | zstd -d | tar x`, zst))
	r.reportMemory()
}
