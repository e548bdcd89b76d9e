//go:build bench

package swarm

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/pipeline"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/origin"
)

// BenchmarkPeersOnLoopback shows what peers cost where no link is the limit. Both ends share the machine's cores.
func BenchmarkPeersOnLoopback(b *testing.B) {
	need.Root(b)
	shell(b, "ip link set lo up")
	server, err := origin.Start("127.0.0.1:0")
	require.NoError(b, err)
	defer server.Down()
	data := make([]byte, fileSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	threeWays(b, "256 MiB file", content.File, server.Put("model", data), nil)

	packed := filepath.Join(b.TempDir(), "src.tar.gz")
	require.NoError(b, exec.Command("sh", "-ec", `tar -cf - -C "$(go env GOROOT)/src/" . | gzip -1 >"$0"`, packed).Run())
	threeWays(b, "Go's source as .tar.gz", content.Archive, server.PutFile("src", packed), nil)

	small := map[string][]byte{}
	for i := range 10_000 {
		small[fmt.Sprintf("%d/%d", i%100, i)] = data[i:][:1000]
	}
	models := hub.Start(b, hub.Options{})
	models.Commit("owner/small", "main", small)
	threeWays(b, "10,000 files of 1 kB", content.Directory, "hf://owner/small", models.Secret(""))
}

// threeWays prints medians of three: from the origin with peers off, from the origin with peers on, and from that node.
func threeWays(b *testing.B, title string, kind content.Kind, uri string, secret source.Secret) {
	var took [3][]float64
	for range 3 {
		broker, err := NewBroker(0)
		require.NoError(b, err)
		entry, err := broker.Pin(b.Context(), content.Entry{Kind: kind}, uri, secret)
		require.NoError(b, err)
		var ends []func()
		for way := range took {
			options, me := Options{Dir: b.TempDir(), Capacity: 4 * fileSize}, pipeline.Peer{Node: fmt.Sprint(way)}
			if way > 0 {
				options.Listener, err = net.Listen("tcp", "127.0.0.1:0")
				require.NoError(b, err)
				me.Address = options.Listener.Addr().String()
			}
			options.Controller = broker.For(me)
			agent, err := Start(options)
			require.NoError(b, err)
			ends = append(ends, func() { require.NoError(b, agent.Close()); require.NoError(b, os.RemoveAll(options.Dir)) })
			unix.Sync()
			began := time.Now()
			_, err = agent.Get(b.Context(), entry)
			require.NoError(b, err)
			took[way] = append(took[way], time.Since(began).Seconds())
			snapshot, _ := agent.Store.Snapshot(entry.Key)
			require.Equal(b, way == 2, snapshot.FromPeers)
			if way == 0 {
				_, err = options.Controller.Report(b.Context(), Status{Key: entry.Key})
				require.NoError(b, err)
				// So that the next starts with as little in the page cache as this one did.
				ends[0]()
				ends = nil
			}
		}
		for _, end := range ends {
			end()
		}
	}
	median := func(way int) float64 { return slices.Sorted(slices.Values(took[way]))[1] }
	fmt.Printf("%-24s  peers off %.2f s  first node %.2f s  from a peer %.2f s\n", title, median(0), median(1), median(2))
}
