//go:build e2e

package e2e

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/agent/mount"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/plugin/doctor"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/origin"
	"github.com/jobcache/jobcache/test/sandbox"
)

// kinds is the JobCache "all", with one item of each kind. Its script reads them all in /jobcache, and runs a program of each.
type kinds struct {
	*v1alpha1.JobCache
	script, want string
	// streaming holds the Streaming item back, so that pods get it through FUSE. Release it before they read.
	streaming *origin.Gate
}

func (w *world) everyKind() *kinds {
	const name = "all"
	program := func(word string) []byte {
		return append([]byte("#!/bin/sh\necho "+word+"; exit\n"), noise(word[0], 2*mib)...)
	}
	put := func(word string) string { return w.origin.Put(name+"/"+word, program(word)) }
	archive, digest := packedTree(w.t, 20)
	spec := withArchives(files(put("file"), put("streamed"), put("lazy")), w.origin.Put(name+"/env", archive))
	spec.Files[1].FetchPolicy, spec.Files[2].FetchPolicy = v1alpha1.Streaming, v1alpha1.OnDemand
	k := &kinds{script: "cd /jobcache; env/bin/hello; (cd env; " + treeDigest + ")", want: "hello\n" + digest}
	programs := map[string]string{"file": "file", "streamed": "streamed", "lazy": "lazy"}
	if !sandbox.OnOwnCluster() { // A directory needs a server beside the origin.
		server := hub.Start(w.t, hub.Options{Host: sandbox.Address})
		server.Commit("team/model", "main", map[string][]byte{"deep/run": program("directory")})
		spec.Files = append(spec.Files, v1alpha1.File{Item: v1alpha1.Item{URI: "hf://team/model", SecretRef: w.secret(name, server.Secret(""))}})
		programs["model/deep/run"] = "directory"
	}
	for path, word := range programs {
		k.script += "; ./" + path + "; sha256sum <" + path
		k.want += word + "\n" + sum(program(word))
	}
	k.streaming = w.origin.Hold(name+"/streamed", mib)
	w.t.Cleanup(k.streaming.Release)
	k.JobCache = w.jobCache(name, spec)
	return k
}

func TestEveryKindOfItem(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t, map[string]string{"pod-security.kubernetes.io/enforce": "restricted"})
	k := w.everyKind()
	pods := []*corev1.Pod{
		w.start("first", "all", sandbox.At(w.first), sandbox.Restricted(1001)),
		w.start("second", "all", sandbox.At(w.second), sandbox.Restricted(1002)),
	}
	k.streaming.Release()
	for _, pod := range pods {
		assert.Equal(t, "2\n"+k.want, w.Exec(t, pod, countFUSE+"; "+k.script), pod.Name)
		w.Delete(t, pod)
	}
}

// withoutSubmounts makes a RuntimeClass for the sandbox's runtime that binds as Kata does.
func (w *world) withoutSubmounts(name string) sandbox.Option {
	class := &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: name}, Handler: "no-submounts"}
	w.Create(w.t, class)
	w.t.Cleanup(func() { w.Delete(w.t, class) })
	return func(pod *corev1.PodTemplateSpec) { pod.Spec.RuntimeClassName = &class.Name }
}

func TestRuntimeWithoutSubmounts(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	here, kata, k := sandbox.At("n1"), w.withoutSubmounts(w.ns), w.everyKind()

	step(t, "a pod gets its files, with the label or with a volume of its own, and so does one with the subPath .", func() {
		own, dot := sandbox.CSIVolume("all", "/jobcache"), func(pod *corev1.PodTemplateSpec) { pod.Spec.Containers[0].VolumeMounts[0].SubPath = "." }
		pods := []*corev1.Pod{
			w.start("labelled", "all", here, kata),
			w.StartPod(t, sandbox.Pod(w.ns, "own", sandbox.Idle, here, kata, own)),
			w.StartPod(t, sandbox.Pod(w.ns, "dot", sandbox.Idle, here, own, dot)),
		}
		k.streaming.Release()
		for _, pod := range pods {
			assert.Equal(t, k.want, w.Exec(t, pod, k.script), pod.Name)
			w.Delete(t, pod)
			assert.Empty(t, w.mounts(pod))
		}
	})

	step(t, "a pod that came before its JobCache is ended with the reason", func() {
		early := w.pod("early", "late", "ls /jobcache/env", here, kata)
		w.Create(t, early)
		w.jobCache("late", k.Spec)
		w.WaitEvent(t, early, "needs a mount for each item")
		w.WaitPhase(t, early, corev1.PodFailed)
		assert.Contains(t, w.Kubectl(t, "get", "pod", early.Name, "--namespace", w.ns), "LayoutChanged")
	})

	step(t, "an agent does not start with such a runtime, as it would get if that were the default", func() {
		agent := corev1.PodTemplateSpec{Spec: w.Agent(t, "n1").Spec}
		agent.Spec.RestartPolicy = corev1.RestartPolicyNever
		kata(&agent)
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: sandbox.Release, Name: w.ns}, Spec: agent.Spec}
		w.Create(t, pod)
		defer w.Delete(t, pod)
		w.WaitPhase(t, pod, corev1.PodFailed)
		assert.Contains(t, w.Logs(t, pod), "set the chart's runtimes.agentClass")
	})

	step(t, "under a name that passes for recursive, items do not look empty, and doctor says what to set", func() {
		const class = "nvidia-experimental"
		misnamed := w.withoutSubmounts(class)
		withoutSELinux := sandbox.At("n2") // SELinux denies root too.
		assert.Equal(t, mount.HiddenHint+"\n"+mount.HiddenHint+"\n",
			w.run("root", "all", "ls /jobcache/env; cat /jobcache/lazy", withoutSELinux, misnamed))
		assert.Regexp(t, `(?s)env.*Permission denied.*lazy.*Permission denied`,
			w.run("user", "all", "exec 2>&1; ! ls /jobcache/env; ! cat /jobcache/lazy", here, misnamed, sandbox.Restricted(1001)))
		findings := w.liveFindings("--node", "n1", "--runtime-class", class)
		require.NotEmpty(t, findings)
		assert.Equal(t, doctor.Failed, findings[0].Verdict)
		assert.Contains(t, findings[0].Detail, `n1: item "archive"`)
		assert.Contains(t, findings[0].Fix, "runtimes.recursiveClasses")
	})
}

// liveFindings runs `doctor --live`, and checks that it leaves nothing behind.
func (w *world) liveFindings(flags ...string) (findings []doctor.Finding) {
	// Its exit code also depends on the nodes that other tests are breaking.
	out, err := sandbox.Run(sandbox.RepositoryPath("bin/kubectl-jobcache"), append([]string{"doctor", "--live", "-o", "json", "-n", w.ns}, flags...)...)
	var report doctor.Report
	require.NoError(w.t, json.Unmarshal([]byte(out), &report), err)
	for _, finding := range report.Findings {
		if finding.Check == "Live" {
			findings = append(findings, finding)
		}
	}
	assert.NotContains(w.t, w.Kubectl(w.t, "get", "pods,jobcaches", "--namespace", w.ns), "jobcache-doctor")
	return findings
}

func TestDoctorLive(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t, map[string]string{"pod-security.kubernetes.io/enforce": "restricted"})
	const read = ": a pod read a file, an unpacked archive, a Streaming file and an OnDemand one"
	var want []doctor.Finding
	for _, detail := range []string{
		w.first + read, w.second + read, w.first + ": it took a file from " + w.second, w.second + ": it took a file from " + w.first,
	} {
		want = append(want, doctor.Finding{Check: "Live", Verdict: doctor.OK, Detail: detail})
	}
	assert.Equal(t, want, w.liveFindings("--node", w.first+","+w.second))
	assert.NotContains(t, w.Kubectl(t, "get", "cacheentries", "--field-selector", "spec.nodeName="+w.second, "-o", "yaml"), "jobcache-doctor")
}
