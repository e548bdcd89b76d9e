//go:build e2e

package sandbox_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/test/sandbox"
)

// These check the sandbox itself, and run only by hand: see docs/sandbox.md.

func TestWorkloads(t *testing.T) {
	c := sandbox.Connect(t)
	namespace := c.Namespace(t, map[string]string{"pod-security.kubernetes.io/enforce": "restricted"})
	origin := c.Origin(t)
	url := origin.Put("file", []byte("hello"))

	job := sandbox.Job(namespace, "fetch", 2, `wget -qO- "$URL"`, sandbox.Env("URL", url), sandbox.Spread(), sandbox.Restricted(1234))
	c.Create(t, job)
	pods := c.WaitComplete(t, job)
	require.Len(t, pods, 2)
	for _, pod := range pods {
		assert.Equal(t, "hello", c.Logs(t, &pod))
		assert.Positive(t, origin.SentByClient("file")[c.NodeAddress(t, pod.Spec.NodeName)].Bytes)
	}

	server := c.StartPod(t, sandbox.Pod(namespace, "server",
		`printf 'hits{b="2",a="1"} 3\nhits{a="2"} 4\n' >/tmp/metrics; httpd -p 8080 -h /tmp; `+sandbox.Idle, sandbox.Restricted(1234)))
	metrics := c.Metrics(t, server)
	assert.Equal(t, sandbox.Metrics{`hits{a="1", b="2"}`: 3, `hits{a="2"}`: 4}, metrics)
	assert.InDelta(t, 3, metrics.Sum("hits", `b="2"`), 0)
	assert.Equal(t, "1234\n", c.Exec(t, server, "id -u"))
	c.WaitEvent(t, server, "Started")

	node := server.Spec.NodeName
	c.Kill(t, node, c.ContainerPID(t, node, namespace, server.Name, sandbox.Container))
	c.WaitPhase(t, server, corev1.PodFailed)
	c.Delete(t, server, job)
	c.WaitGone(t, &pods[0])
}

func TestOutages(t *testing.T) {
	c := sandbox.Connect(t)
	namespace := c.Namespace(t)
	node := c.AddNode(t, "--node-labels=extra=yes")
	assert.Contains(t, c.Nodes(t), node)
	assert.Equal(t, "node/"+node+"\n", c.Kubectl(t, "get", "nodes", "--selector", "extra=yes", "--output", "name"))

	disk := c.AddDisk(t, node, "small", "16M")
	c.OnNode(t, node, `echo kept >"$1/file"; touch /run/lost`, disk)
	_, err := c.TryOnNode(node, `fallocate -l 20M "$1/big"`, disk)
	require.ErrorContains(t, err, "No space left")

	c.StopNode(t, node)
	c.StartNode(t, node)
	c.OnNode(t, node, `test ! -e /run/lost; mountpoint "$1"`, disk)
	c.RestartKubelet(t, node)

	c.StopAPIServer(t)
	_, err = sandbox.Run("kubectl", "get", "nodes")
	require.ErrorContains(t, err, "refused")
	c.StartAPIServer(t)

	assert.Equal(t, "kept\n", c.RunPod(t, sandbox.Pod(namespace, "read", "cat /disk/file", sandbox.At(node),
		sandbox.Volume("disk", "/disk", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: disk}}))))
}
