//go:build bench

package bench

import (
	_ "embed"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/sandbox"
)

//go:embed streaming.py
var programs string

// streamer times the programs of streaming.py in pods, and requires that each gives the same answer whatever the policy.
type streamer struct {
	*rig
	// answer is that of the current comparison.
	answer string
}

func withPolicy(spec v1alpha1.JobCacheSpec, policy v1alpha1.FetchPolicy) v1alpha1.JobCacheSpec {
	spec = *spec.DeepCopy()
	spec.Files[0].FetchPolicy = policy
	return spec
}

// overLink returns a server's URL behind a link of so many bytes a second.
func (r *rig) overLink(server string, speed float64) string {
	link := &relay{server: hostOf(r.b, server), perConnection: func(int64, string) float64 { return math.MaxInt32 }, link: speed}
	return fmt.Sprintf("http://%s:%d", sandbox.Address, link.listen(r.b))
}

// fromMachine mounts directories of the machine in a container, at the same paths.
func fromMachine(pod *corev1.PodTemplateSpec, container *corev1.Container, dirs ...string) {
	for i, dir := range dirs {
		name := "machine-" + strconv.Itoa(i)
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: dir}}})
		container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: dir, ReadOnly: true})
	}
}

// pod has Python as a warm image would, with all its files in memory.
func (s *streamer) pod(program string, options ...sandbox.Option) *corev1.Pod {
	env := input(s.b, "serve")
	python := func(pod *corev1.PodTemplateSpec) {
		main := &pod.Spec.Containers[0]
		main.Command = append([]string{env + "/bin/python", "-c", programs}, strings.Fields(program)...)
		fromMachine(pod, main, "/usr", "/lib", "/lib64", env)
	}
	return sandbox.Pod(s.ns, s.name(), "", slices.Concat([]sandbox.Option{python, withToken, sandbox.Env("USER", "root")}, options)...)
}

// run returns the time from the pods' creation to the last answer.
func (s *streamer) run(pods ...*corev1.Pod) (took time.Duration) {
	s.OnNode(s.b, node, "sync -f /var/lib")
	created, err := os.ReadFile("/proc/uptime")
	require.NoError(s.b, err)
	for _, pod := range pods {
		s.Create(s.b, pod)
	}
	for _, pod := range pods {
		s.WaitPhase(s.b, pod, corev1.PodSucceeded)
		_, printed, _ := strings.Cut(s.Logs(s.b, pod), "answer ")
		answer, uptime, _ := strings.Cut(printed, " ")
		if s.answer == "" {
			s.answer = answer
		}
		require.Equal(s.b, s.answer, answer)
		took = max(took, s.uptime(uptime)-s.uptime(string(created)))
	}
	for _, pod := range pods {
		s.Delete(s.b, pod)
	}
	return took
}

func (s *streamer) cold(spec v1alpha1.JobCacheSpec, policy v1alpha1.FetchPolicy, program string) side {
	use := sandbox.Use(s.jobCache(withPolicy(spec, policy)))
	return side{string(policy), func() time.Duration {
		defer s.empty()
		return s.run(s.pod(program, use, sandbox.At(node)))
	}}
}

func (s *streamer) compare(title string, sides ...side) {
	s.answer = ""
	compare(title, rounds, sides...)
}

func BenchmarkStreamingReaders(b *testing.B) {
	s := &streamer{rig: newRig(b)}
	uncapped := s.origin.PutFile("half.bin", input(b, "half.bin"))
	fast := s.overLink(uncapped, modelLink) + "/half.bin"
	for _, row := range []struct{ name, title, uri, program string }{
		{"late", "in order after 20 s, over a link that takes 20 s", s.overLink(uncapped, gib/20.0) + "/half.bin", "in_order 20"},
		{"inOrder", "in order at once, at 256 MiB/s", fast, "in_order"},
		{"blocks", "in random blocks of 1 MiB at once, at 256 MiB/s", fast, "at_random 1024 1048576"},
		{"scattered", "in 10,000 random reads of 4 KiB at once, at 256 MiB/s", fast, "at_random 10000 4096"},
		{"uncappedInOrder", "in order at once, with no cap", uncapped, "in_order"},
		{"uncappedBlocks", "in random blocks of 1 MiB at once, with no cap", uncapped, "at_random 1024 1048576"},
	} {
		b.Run(row.name, func(*testing.B) {
			spec := file(row.uri, nil)
			s.compare("From a pod's creation until it has read 1 GiB "+row.title,
				s.cold(spec, v1alpha1.Streaming, row.program), s.cold(spec, v1alpha1.Eager, row.program))
		})
	}
	s.reportMemory()
}

func BenchmarkStreamingModel(b *testing.B) {
	const id, link = "openai-community/gpt2", 50 << 20
	s := &streamer{rig: newRig(b)}
	mirror := hub.Start(b, hub.Options{Host: sandbox.Address, BeforeCDN: func(cdn string) string { return s.overLink(cdn, link) }})
	mirror.CommitDir(b, id, input(b, "gpt2"))
	spec := file("hf://"+id, s.secret(mirror.Secret("")))
	spec.HubCache = true

	bucket := s.startS3()
	files, err := filepath.Glob(input(b, "gpt2/*"))
	require.NoError(b, err)
	for _, name := range files {
		_, err := bucket.Admin.FPutObject(b.Context(), "bench", "gpt2/"+filepath.Base(name), name, minio.PutObjectOptions{DisableContentSha256: true})
		require.NoError(b, err)
	}
	keys := bucket.Secret()
	without := func(name, program string, options ...sandbox.Option) side {
		options = append(options, sandbox.At(node))
		return side{name, func() time.Duration { return s.run(s.pod(program, options...)) }}
	}
	download := without("an init container with hf download", "answer",
		sandbox.Volume("cache", "/cache", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}), sandbox.Env("HF_HUB_CACHE", "/cache"),
		func(pod *corev1.PodTemplateSpec) {
			fetcher := *pod.Spec.Containers[0].DeepCopy()
			fetcher.Name, fetcher.Command = "fetch", []string{input(b, "serve/bin/hf"), "download", "--quiet", id}
			fetcher.Env = append(fetcher.Env, corev1.EnvVar{Name: "HF_ENDPOINT", Value: mirror.URL}, corev1.EnvVar{Name: "HF_HUB_DISABLE_UPDATE_CHECK", Value: "1"})
			sandbox.Env("HF_HUB_OFFLINE", "1")(pod)
			pod.Spec.InitContainers = []corev1.Container{fetcher}
		})
	runAI := without("Run:ai's streamer from S3", "answer s3://bench/gpt2/",
		sandbox.Env("AWS_ACCESS_KEY_ID", string(keys["AWS_ACCESS_KEY_ID"])), sandbox.Env("AWS_SECRET_ACCESS_KEY", string(keys["AWS_SECRET_ACCESS_KEY"])),
		sandbox.Env("AWS_ENDPOINT_URL", s.overLink(bucket.URL, link)), sandbox.Env("AWS_REGION", "us-east-1"), sandbox.Env("AWS_EC2_METADATA_DISABLED", "true"),
		sandbox.Env("RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING", "0"), sandbox.Env("HF_HUB_OFFLINE", "1"))
	runAI.run() // This brings Python's files into memory.
	s.compare("From a pod's creation to GPT-2's first token, at 50 MiB/s",
		s.cold(spec, v1alpha1.Streaming, "answer"), s.cold(spec, v1alpha1.Eager, "answer"), download, runAI)
}

func BenchmarkStreamingWholeFile(b *testing.B) {
	p := newPager(b)
	uri := p.origin.PutFile("half.bin", input(b, "half.bin"))
	use := sandbox.Use(p.jobCache(withPolicy(file(uri, nil), v1alpha1.Streaming)))
	start := func() string {
		pod := p.StartPod(b, sandbox.Pod(p.ns, p.name(), sandbox.Idle, use, sandbox.At(node)))
		b.Cleanup(func() { p.Delete(b, pod) })
		return p.volumeOf(pod) + "/data"
	}
	gate := p.origin.Hold("half.bin", gib/2)
	streamed := start()
	gate.Release()
	p.RunPod(b, sandbox.Pod(p.ns, p.name(), "true", sandbox.Use(p.jobCache(file(uri, nil))), sandbox.At(node)))
	local := start()
	require.Equal(b, "fuseblk\next2/ext3\n", p.OnNode(b, node, `stat --file-system --format %T "$@"`, streamed, local))

	const more = 11
	compare("A streamed file of 1 GiB that is whole, in order from the disk", more,
		p.direct("through the pod's FUSE mount", "sequential", streamed), p.direct("as a local file", "sequential", local))
	fromMemory := func(name, path string) side {
		return side{name, func() time.Duration { return p.timeWarm("", "sequential", path, "24") }}
	}
	compare("The same, 24 times from memory", more, fromMemory("through the pod's FUSE mount", streamed), fromMemory("as a local file", local))
}

func BenchmarkFourNodes(b *testing.B) {
	s := &streamer{rig: newRig(b)}
	nodes := []string{"n1", "n2", s.AddNode(b), s.AddNode(b)}
	row := func(title string, spec v1alpha1.JobCacheSpec, size float64, program string) {
		use := sandbox.Use(s.jobCache(spec))
		var copies []float64
		on := func(name string, nodes []string) side {
			return side{name, func() time.Duration {
				defer s.empty()
				var pods []*corev1.Pod
				for _, node := range nodes {
					pods = append(pods, s.pod(program, use, sandbox.At(node)))
				}
				s.origin.ResetCounts()
				took := s.run(pods...)
				if len(nodes) > 1 {
					copies = append(copies, float64(s.origin.Sent("").Bytes)/size)
				}
				return took
			}}
		}
		s.compare(title, on("1 node", nodes[:1]), on("4 nodes at once", nodes))
		fmt.Printf("  copies that the origin sent to 4 nodes: %.2f\n", slices.Sorted(slices.Values(copies)))
	}
	const tenth, table = 2 * gib / 10, 64 << 20
	data, err := os.ReadFile(input(b, "tenth.bin"))
	require.NoError(b, err)
	s.origin.Put("tenth.bin", data)
	s.origin.Put("table", data[:table])
	link := s.overLink(s.origin.URL(""), 50<<20)
	row("Streaming: 205 MiB in order, at 50 MiB/s", withPolicy(file(link+"/tenth.bin", nil), v1alpha1.Streaming), tenth, "in_order")
	row("On demand: the same 64 MiB in order, at 50 MiB/s", onDemand(file(link+"/table", nil)), table, "in_order")
}

// BenchmarkOnDemandAsking times reads of pages that no other node has.
func BenchmarkOnDemandAsking(b *testing.B) {
	p := newPager(b)
	p.origin.PutFile("data", input(b, "half.bin"))
	name := p.jobCache(onDemand(file(p.front(p.origin)+"/data", nil)))
	read := func(title string, others ...string) side {
		return side{title, func() time.Duration {
			defer p.empty()
			var pod *corev1.Pod
			for _, node := range append(others, node) {
				pod = p.StartPod(b, sandbox.Pod(p.ns, p.name(), sandbox.Idle, sandbox.Use(name), sandbox.At(node)))
				defer p.Delete(b, pod)
				p.Exec(b, pod, "head -c 1 /jobcache/data >/dev/null")
			}
			return p.time("", "scattered", p.volumeOf(pod)+"/data", "100")
		}}
	}
	compare("On demand: 100 random reads of 4 KiB, cold, with 30 ms a request", rounds,
		read("with no other reader"), read("asking 3 nodes that have none", "n2", p.AddNode(b), p.AddNode(b)))
}
