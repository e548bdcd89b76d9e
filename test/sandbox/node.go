package sandbox

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func control(t testing.TB, args ...string) string {
	t.Helper()
	require.False(t, OnOwnCluster(), "this is only for the sandbox")
	return mustRun(t, RepositoryPath("hack/sandbox"), args...)
}

// Nodes returns the nodes' names in order, stopped ones included.
func (c *Cluster) Nodes(t testing.TB) []string {
	t.Helper()
	var names []string
	for line := range strings.Lines(control(t, "status")) {
		names = append(names, strings.Fields(line)[0])
	}
	return names
}

// NodeAddress returns a node's IP address.
func (c *Cluster) NodeAddress(t testing.TB, node string) string {
	t.Helper()
	index, err := strconv.Atoi(strings.TrimPrefix(node, "n"))
	require.NoError(t, err, "nodes are named n1, n2 and so on")
	return fmt.Sprintf("10.77.0.%d", 10+index)
}

// OnNode runs a bash script as root on a node, with args as $1 and on, and returns its standard output.
func (c *Cluster) OnNode(t testing.TB, node, script string, args ...string) string {
	t.Helper()
	output, err := c.TryOnNode(node, script, args...)
	require.NoError(t, err)
	return output
}

// TryOnNode is OnNode for a script that may fail.
func (c *Cluster) TryOnNode(node, script string, args ...string) (string, error) {
	return Run(RepositoryPath("hack/sandbox"), append([]string{"node", node, "bash", "-ec", script, "bash"}, args...)...)
}

// NodeFile returns the machine's path of a node's file under /var/lib, /var/log, /mnt or /tmp. It works even while the
// node is stopped. The path leads through /proc into another mount namespace, so do not resolve its links.
func (c *Cluster) NodeFile(node, path string) string {
	return filepath.Join(os.Getenv("JOBCACHE_SANDBOX"), "hosts", node, "root", path)
}

// StopNode simulates a power cut: the node's processes, mounts and network all vanish at once. The node boots again
// when the test ends.
func (c *Cluster) StopNode(t testing.TB, node string) {
	t.Helper()
	t.Cleanup(func() {
		if strings.Contains(control(t, "status"), node+" stopped") {
			c.StartNode(t, node)
		}
	})
	control(t, "stop", node)
}

// StartNode boots a stopped node with its disks as they were, and waits until it is Ready.
// For a moment after, its pods' statuses may still be those from before.
func (c *Cluster) StartNode(t testing.TB, node string) {
	t.Helper()
	control(t, "start", node)
}

// SetLink disconnects a running node from the network, or connects it again.
func (c *Cluster) SetLink(t testing.TB, node string, up bool) {
	t.Helper()
	mustRun(t, "ip", "link", "set", node, map[bool]string{true: "up", false: "down"}[up])
}

// AddNode boots one more node, for the rest of the test, and returns its name.
// A flag might be "--register-with-taints=key:NoSchedule" or "--node-labels=key=value".
func (c *Cluster) AddNode(t testing.TB, kubeletFlags ...string) string {
	t.Helper()
	return c.AddNodeOfSize(t, os.Getenv("JOBCACHE_SANDBOX_DISK"), kubeletFlags...)
}

// AddNodeOfSize is AddNode for a node whose filesystem has a size such as "1G", or the default one if that is empty.
func (c *Cluster) AddNodeOfSize(t testing.TB, size string, kubeletFlags ...string) string {
	t.Helper()
	return c.addNode(t, "JOBCACHE_SANDBOX_DISK="+size, kubeletFlags)
}

// AddVM is AddNode for a virtual machine with a kernel such as "6.12".
func (c *Cluster) AddVM(t testing.TB, kernel string, kubeletFlags ...string) string {
	t.Helper()
	return c.addNode(t, "JOBCACHE_SANDBOX_KERNEL="+kernel, kubeletFlags)
}

func (c *Cluster) addNode(t testing.TB, setting string, kubeletFlags []string) string {
	t.Helper()
	command := append([]string{setting, RepositoryPath("hack/sandbox"), "add"}, kubeletFlags...)
	node := strings.TrimSpace(mustRun(t, "env", command...))
	t.Cleanup(func() {
		if strings.Contains(control(t, "status"), node+" ") {
			c.RemoveNode(t, node)
		}
	})
	return node
}

// RebootNode has a virtual machine shut down in order and boot again, and waits until it is Ready.
func (c *Cluster) RebootNode(t testing.TB, node string) {
	t.Helper()
	control(t, "reboot", node)
}

// RemoveNode stops a node as StopNode does, and deletes its disks and its Node object.
func (c *Cluster) RemoveNode(t testing.TB, node string) {
	t.Helper()
	control(t, "remove", node)
}

// AddDisk mounts a new ext4 filesystem of a size such as "64M" on a node, and returns its path, /mnt/NAME.
// It outlasts reboots, and goes when the test ends.
func (c *Cluster) AddDisk(t testing.TB, node, name, size string) string {
	t.Helper()
	control(t, "add-disk", node, name, size)
	t.Cleanup(func() {
		if strings.Contains(control(t, "status"), node+" ") {
			control(t, "remove-disk", node, name)
		}
	})
	return "/mnt/" + name
}

// RestartKubelet kills a node's kubelet, and waits until the next one is healthy.
func (c *Cluster) RestartKubelet(t testing.TB, node string) {
	t.Helper()
	control(t, "restart-kubelet", node)
}

// StopAPIServer kills the API server. It starts again when the test ends.
func (c *Cluster) StopAPIServer(t testing.TB) {
	t.Helper()
	t.Cleanup(func() { c.StartAPIServer(t) })
	control(t, "stop", "apiserver")
}

// StartAPIServer starts a stopped API server, and waits until it is ready.
func (c *Cluster) StartAPIServer(t testing.TB) {
	t.Helper()
	control(t, "start", "apiserver")
}

// ContainerPID asks a node's runtime, not the API server, for the main process of the running container
// that has this name in the pod. The id is the node's own, for use with OnNode.
func (c *Cluster) ContainerPID(t testing.TB, node, namespace, pod, container string) int {
	t.Helper()
	filter := fmt.Sprintf(`labels."io.kubernetes.pod.namespace"==%q,labels."io.kubernetes.pod.name"==%q,`+
		`labels."io.kubernetes.container.name"==%q`,
		namespace, pod, container)
	var pid int
	Eventually(t, fmt.Sprintf("container %s of pod %s to run on %s", container, pod, node), func(context.Context) error {
		output, err := c.TryOnNode(node, `ctr -n k8s.io tasks list |
			grep -Ff <(ctr -n k8s.io containers list --quiet "$1") | awk '$3 == "RUNNING" { print $2 }'`, filter)
		if err != nil {
			return err
		}
		pid, err = strconv.Atoi(strings.TrimSpace(output))
		return err
	})
	return pid
}

// Kill sends SIGKILL to a node's process, and waits until it is gone.
func (c *Cluster) Kill(t testing.TB, node string, pid int) {
	t.Helper()
	c.OnNode(t, node, `kill -KILL "$1"; while kill -0 "$1" 2>/dev/null; do sleep 0.05; done`, strconv.Itoa(pid))
}
