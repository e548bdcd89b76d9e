//go:build bench

package bench

import (
	_ "embed"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/test/sandbox"
)

//go:embed clients.py
var clients string

// In the scale model, 128 connections fill the link, as they do one of about 90 Gbit/s at 85 MB/s each.
const (
	gib           = 1 << 30
	perConnection = 2 << 20
	modelLink     = 128 * perConnection
)

func evenly(int64, string) float64 { return perConnection }

func hostOf(b *testing.B, uri string) string {
	parsed, err := url.Parse(uri)
	require.NoError(b, err)
	return parsed.Host
}

// through serves the 1 GiB file behind a relay, and returns its URI at a host of the sandbox.
func (r *rig) through(host string, speed func(int64, string) float64) string {
	server := hostOf(r.b, r.origin.PutFile("half.bin", input(r.b, "half.bin")))
	return fmt.Sprintf("http://%s:%d/half.bin", host, (&relay{server: server, perConnection: speed}).listen(r.b))
}

func BenchmarkSlowConnections(b *testing.B) {
	r := newRig(b)
	uri := r.through(sandbox.Address, evenly)
	oneInTwenty := r.through(sandbox.Address, func(number int64, _ string) float64 {
		if number%20 == 0 {
			return perConnection / 100
		}
		return perConnection
	})
	addresses := r.fourAddresses("mirrors")
	oneInFour := func(share float64) string {
		return r.through("mirrors", func(_ int64, address string) float64 {
			if address == addresses[0] {
				return perConnection * share
			}
			return perConnection
		})
	}
	compareCosts("1 GiB at 2 MiB/s a connection", 1,
		r.fromOrigin("jobcache", file(uri, nil)),
		r.tool("128 threads, 8 MiB each", `"$1" -c "$2" plain "$3" $4 128`, input(b, "kserve/bin/python"), clients, uri, strconv.Itoa(gib)),
		r.fromOrigin("1 in 20 connections at 1/100", file(oneInTwenty, nil)),
		r.fromOrigin("1 of 4 addresses at 1/100", file(oneInFour(0.01), nil)),
		r.fromOrigin("1 of 4 addresses at 1/5", file(oneInFour(0.2), nil)))
	r.reportMemory()
}

// fourAddresses gives the control plane four more addresses, and makes a name in the namespace resolve to them.
func (r *rig) fourAddresses(name string) (addresses []string) {
	meta := metav1.ObjectMeta{Namespace: r.ns, Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: name}}
	slice := &discoveryv1.EndpointSlice{ObjectMeta: meta, AddressType: discoveryv1.AddressTypeIPv4, Ports: []discoveryv1.EndpointPort{{Name: new(""), Port: new(int32(80)), Protocol: new(corev1.ProtocolTCP)}}}
	for i := range 4 {
		address := net.ParseIP(sandbox.Address).To4()
		address[3] = byte(250 + i)
		change := func(verb string) {
			_, err := sandbox.Run("ip", "address", verb, address.String()+"/32", "dev", "br0")
			require.NoError(r.b, err)
		}
		change("replace")
		r.b.Cleanup(func() { change("delete") })
		addresses = append(addresses, address.String())
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: addresses[i : i+1]})
	}
	r.Create(r.b, slice, &corev1.Service{ObjectMeta: meta, Spec: corev1.ServiceSpec{ClusterIP: corev1.ClusterIPNone}})
	return addresses
}

func BenchmarkSlowConnectionsToS3(b *testing.B) {
	r := newRig(b)
	server := r.startS3()
	front := &relay{server: hostOf(b, server.URL), perConnection: evenly, link: modelLink, latency: 30 * time.Millisecond}
	keys := server.Secret()
	endpoint := fmt.Sprintf("http://%s:%d", sandbox.Address, front.listen(b))
	keys["AWS_ENDPOINT_URL"] = []byte(endpoint)
	secret := r.secret(keys)
	tool := func(name, script string, args ...string) way {
		return r.tool(name, exportKeys+script,
			append([]string{string(keys["AWS_ACCESS_KEY_ID"]), string(keys["AWS_SECRET_ACCESS_KEY"]), endpoint}, args...)...)
	}
	crt := func(prefix string) way {
		return tool("awscrt, 128 parts of 1 MiB", `"$1" -c "$2" crt bench "$3" 128 1`, input(b, "kserve/bin/python"), clients, prefix)
	}
	s5cmd := func(from string, files, parts, partMiB int) way {
		return tool(fmt.Sprintf("s5cmd, %d x %d parts of %d MiB", files, parts, partMiB),
			`s5cmd --log error --endpoint-url "$AWS_ENDPOINT_URL" --numworkers $2 cp --concurrency $3 --part-size $4 "$1" .`,
			from, strconv.Itoa(files), strconv.Itoa(parts), strconv.Itoa(partMiB))
	}

	const shards, shardSize = 30, 35 << 20
	model, err := os.Open(input(b, "model.bin"))
	require.NoError(b, err)
	defer model.Close()
	put := func(key string, offset, size int64) {
		_, err := server.Admin.PutObject(b.Context(), "bench", key, io.NewSectionReader(model, offset, size), size, minio.PutObjectOptions{DisableContentSha256: true})
		require.NoError(b, err)
	}
	row := func(name, title, prefix string, size float64, beside way, upload func()) {
		b.Run(name, func(*testing.B) {
			upload()
			compareCosts("S3 at 2 MiB/s a connection, 256 MiB/s in all, and 30 ms a request: "+title, size/gib,
				r.fromOrigin("jobcache", file("s3://bench/"+prefix, secret)), crt(prefix), beside)
		})
	}
	row("object", "one object of 1 GiB", "half.bin", gib, s5cmd("s3://bench/half.bin", 1, 128, 1), func() { put("half.bin", 0, gib) })
	row("shards", "30 shards of 35 MiB", "model/", shards*shardSize, s5cmd("s3://bench/model/*", shards, 5, 1), func() {
		for i := range int64(shards) {
			put(fmt.Sprintf("model/shard-%02d", i), i*shardSize, shardSize)
		}
	})
	row("small", "10,000 objects of 16 KiB", "small/", 10_000*16<<10, s5cmd("s3://bench/small/*", 128, 1, 1), func() {
		r.putSmall(server, 10_000, 16<<10)
	})
	r.reportMemory()
}

// capFlows gives each of 64 groups of ports 80 Mbit/s of what a node sends.
const capFlows = `tc qdisc add dev eth0 root handle 1: htb
	for group in $(seq 0 63); do
		tc class add dev eth0 parent 1: classid 1:$((group + 1)) htb rate 80mbit quantum 60000
		tc filter add dev eth0 parent 1: protocol ip u32 match ip sport 7443 0xffff match ip dport $((2 * group)) 0x7e flowid 1:$((group + 1))
	done`

func BenchmarkFromAPeer(b *testing.B) {
	const warmNode = "n2"
	r := newRig(b)
	uri := r.origin.PutFile("half.bin", input(b, "half.bin"))
	jobCache := r.jobCache(file(uri, nil))
	fromPeer := func(name, setUp, tearDown string) way {
		return way{name, func() cost {
			_, holder := r.fetchOn(warmNode, jobCache)
			r.waitReported()
			r.origin.ResetCounts()
			r.OnNode(b, warmNode, setUp)
			defer r.OnNode(b, warmNode, tearDown)
			c, pod := r.fetchOn(node, jobCache)
			require.Less(b, r.origin.Sent("").Bytes, int64(1<<20))
			r.Delete(b, pod)
			r.Delete(b, holder)
			r.empty()
			return c
		}}
	}
	compareCosts("1 GiB with no caps. One flow of 80 Mbit/s would take 107 s", 1,
		r.fromOrigin("from a plain HTTP origin", file(uri, nil)),
		fromPeer("from a warm peer", "true", "true"),
		fromPeer("the same, at 80 Mbit/s a flow", capFlows, "tc qdisc delete dev eth0 root"),
		r.tool("curl", `curl -fsSO "$1"`, uri))
	r.reportMemory()
}
