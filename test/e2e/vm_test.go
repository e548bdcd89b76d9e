//go:build e2e && vm

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// vm is the node that `make test-vm` boots as a virtual machine.
const vm = "n1"

// TestVMIsLikeAProductionNode keeps the other tests from passing on a node that lacks what they are about.
func TestVMIsLikeAProductionNode(t *testing.T) {
	w := newWorld(t)
	facts := w.OnNode(t, vm, `uname -r; stat -f -c %T /sys/fs/cgroup; findmnt -no FSTYPE,OPTIONS /var/lib/jobcache; getenforce
		containerd --version; cat "/proc/$(pgrep -f '^/usr/bin/jobcache agent')/cgroup"`)
	require.Regexp(t, `^6\.1\..*\ncgroup2fs\nxfs .*noexec.*\nEnforcing\ncontainerd .* 2\..*\n0::/kubepods.slice/.*\.scope\n$`, facts,
		"if the sandbox was up already, take it down first")
}

func atLevel(level string) sandbox.Option {
	return func(pod *corev1.PodTemplateSpec) {
		pod.Spec.SecurityContext.SELinuxOptions = &corev1.SELinuxOptions{Level: level}
	}
}

// deleteAgent deletes the virtual machine's agent, as an upgrade does, and returns once it has exited.
func (w *world) deleteAgent() { w.Delete(w.t, w.Agent(w.t, vm)) }

func TestVMConfinedPodsRead(t *testing.T) {
	w := newWorld(t)
	here, user, k := sandbox.At(vm), sandbox.Restricted(1001), w.everyKind()
	const label = `tr -d '\0' </proc/self/attr/current; echo; `
	pods := map[string]*corev1.Pod{}

	step(t, "pods with different labels read every kind of item, and none relabels what they share", func() {
		pods["s0:c1,c2"] = w.start("first", "all", here, user, atLevel("s0:c1,c2"))
		writable := func(pod *corev1.PodTemplateSpec) { pod.Spec.Volumes[0].CSI.ReadOnly = nil }
		pods["s0:c3,c4"] = w.StartPod(t, sandbox.Pod(w.ns, "second", sandbox.Idle, here, user, atLevel("s0:c3,c4"),
			sandbox.CSIVolume("all", "/jobcache"), writable))
		k.streaming.Release()
		for level, pod := range pods {
			assert.Equal(t, "system_u:system_r:container_t:"+level+"\n2\n"+k.want, w.Exec(t, pod, label+countFUSE+"; "+k.script))
		}
	})

	step(t, "a cache with the label of /var/lib, as an earlier release leaves it, is denied until the next agent starts", func() {
		pod := pods["s0:c1,c2"]
		w.OnNode(t, vm, `chcon --recursive --type var_lib_t "$1"`, storeDir)
		assert.Contains(t, w.Exec(t, pod, "cat /jobcache/file 2>&1 >/dev/null || true"), "Permission denied")
		w.origin.ResetCounts()
		w.deleteAgent()
		w.Agent(t, vm)
		assert.Equal(t, k.want, w.Exec(t, pod, k.script))
		assert.Equal(t, k.want, w.run("later", "all", k.script, here))
		assert.Less(t, w.origin.Sent("").Bytes, int64(mib), "nothing was fetched again")
	})
}

// Before Linux 6.9 the kernel cannot send a request again that a dead agent had read.
func TestVMReadInFlightOutlastsTheAgent(t *testing.T) {
	for _, name := range []string{"killed", "upgraded"} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			data := map[string][]byte{"streamed": noise(70, 4*mib), "lazy": noise(71, 4*mib), "never": noise(72, 4*mib)}
			spec := files(w.origin.Put("streamed", data["streamed"]), w.origin.Put("lazy", data["lazy"]), w.origin.Put("never", data["never"]))
			for i, policy := range []v1alpha1.FetchPolicy{v1alpha1.Streaming, v1alpha1.OnDemand, v1alpha1.OnDemand} {
				spec.Files[i].FetchPolicy = policy
			}
			w.jobCache("all", spec)
			streamed, lazy, never := w.origin.Hold("streamed", mib), w.origin.Hold("lazy", mib/4), w.origin.Hold("never", mib/4)
			defer never.Release()
			// The reads begin together, since one that waits long for its source fails.
			reader := func(name, script string) *corev1.Pod {
				return w.StartPod(t, w.pod(name, "all", "trap : USR1; sleep 2147483647 & wait || true; "+script, sandbox.At(vm)))
			}
			readers := map[*corev1.Pod]string{
				reader("streamed", "sha256sum </jobcache/streamed"):                                      sum(data["streamed"]),
				reader("lazy", "sha256sum </jobcache/lazy"):                                              sum(data["lazy"]),
				reader("direct", "dd if=/jobcache/lazy iflag=direct bs=1M status=none 2>&1 | sha256sum"): sum(data["lazy"]),
			}
			stuck := reader("stuck", "cat /jobcache/never >/dev/null")
			if name == "upgraded" {
				w.Kubectl(t, "rollout", "restart", "daemonset/jobcache-keeper", "--namespace", sandbox.Release)
				w.WaitReady(t)
			}
			w.OnNode(t, vm, `pkill -USR1 -f '^sh -ec trap : USR1'`)
			w.waitOnNode(vm, "every reader to wait in the kernel",
				`[ "$(ps -eo wchan:30,comm | grep -cE '^(folio_wait|request_wait|fuse).* (sha256sum|dd|cat)$')" = 4 ]`)

			if name == "upgraded" {
				w.deleteAgent()
			} else {
				w.KillAgent(t, vm)
			}
			streamed.Release()
			lazy.Release()
			w.Delete(t, stuck)
			assert.Empty(t, w.mounts(stuck))
			for pod, want := range readers {
				assert.Equal(t, want, w.output(pod), pod.Name)
				w.Delete(t, pod)
				assert.Empty(t, w.mounts(pod))
			}
		})
	}
}

// The guest's page cache is lost, so this shows whether the store flushes what it has called whole.
func TestVMGoesDownDuringAFill(t *testing.T) {
	for name, goDown := range map[string]func(*world){
		"power cut": func(w *world) { w.StopNode(w.t, vm); w.StartNode(w.t, vm) },
		"reboot":    func(w *world) { w.RebootNode(w.t, vm) },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			here, k, half := sandbox.At(vm), w.everyKind(), noise(73, 48*mib)
			archive, digest := packedTree(t, 2000)
			w.jobCache("half", withArchives(files(w.origin.Put("half", half)), w.origin.Put("tree", archive)))
			file, tree := w.origin.Hold("half", 40*mib), w.origin.Hold("tree", int64(len(archive)/2))
			// Nothing reaches the disk now unless it is flushed.
			w.OnNode(t, vm, "sysctl -q vm.dirty_writeback_centisecs=0 fs.xfs.xfssyncd_centisecs=720000")
			loader := w.pod("loader", "half", "sha256sum </jobcache/half; cd /jobcache/tree; "+treeDigest, here)
			w.Create(t, loader)
			w.reached(file)
			w.reached(tree)
			service := w.start("service", "all", here, restartAlways)
			k.streaming.Release()
			require.Equal(t, k.want, w.Exec(t, service, k.script))
			w.waitRefs(vm, w.origin.URL("all/streamed"), 1)
			w.origin.ResetCounts()

			goDown(w)
			file.Release()
			tree.Release()
			assert.Equal(t, sum(half)+digest, w.output(loader))
			w.WaitFor(t, service, "to run again", ranAgain(service))
			assert.Equal(t, k.want, w.Exec(t, service, k.script))
			for _, item := range []string{"file", "streamed", "env"} {
				assert.Less(t, w.origin.Sent("all/"+item).Bytes, int64(16), "%s was whole", item)
			}
			w.Delete(t, service, loader)
			w.waitOnNode(vm, "no hold and no staged entry to be left", `[ -z "$(find "$1/holds" "$1/staging" -mindepth 1)" ]`, storeDir)
		})
	}
}

func inUserNamespace(pod *corev1.PodTemplateSpec) { pod.Spec.HostUsers = new(false) }

// isRemapped fails in a pod whose root is the node's.
const isRemapped = `awk '$2 == 0 { exit 1 }' /proc/self/uid_map; `

func TestVMUserNamespaces(t *testing.T) {
	t.Run("Linux 6.1 cannot id-map FUSE", func(t *testing.T) {
		w := newWorld(t)
		here, k := sandbox.At(vm), w.everyKind()
		w.waiting("before Linux 6.12", "refused", "all", "true", here, inUserNamespace)

		spec := *k.Spec.DeepCopy()
		spec.Files[2].FetchPolicy = v1alpha1.Eager
		w.jobCache("whole", spec)
		pod := w.pod("reader", "whole", isRemapped+countFUSE+"; "+k.script, here, inUserNamespace)
		w.Create(t, pod)
		w.reached(k.streaming)
		k.streaming.Release()
		assert.Equal(t, "0\n"+k.want, w.output(pod))
	})

	t.Run("Linux 6.12 can", func(t *testing.T) {
		w := newWorld(t)
		node := w.AddVM(t, "6.12", "--register-with-taints=own=yes:NoSchedule")
		require.True(t, strings.HasPrefix(w.OnNode(t, node, "uname -r"), "6.12."))
		w.Agent(t, node)
		k := w.everyKind()
		var pods []*corev1.Pod
		for i, option := range []sandbox.Option{inUserNamespace, sandbox.Restricted(1001)} {
			pods = append(pods, w.start(fmt.Sprint("reader-", i), "all", onOwnNode(node), inUserNamespace, option))
		}
		k.streaming.Release()
		for _, pod := range pods {
			assert.Equal(t, "2\n"+k.want, w.Exec(t, pod, isRemapped+countFUSE+"; "+k.script), pod.Name)
			w.Delete(t, pod)
			assert.Empty(t, w.mounts(pod))
		}
	})
}
