package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const (
	// Release names both the Helm release and its namespace.
	Release = "jobcache"

	driverName     = "jobcache.dev"
	nameLabel      = "app.kubernetes.io/name"
	componentLabel = "app.kubernetes.io/component"
)

// Values are the chart's values, nested as in values.yaml.
type Values = map[string]any

// Install installs or upgrades the chart with exactly these values over its defaults, and waits until it is ready.
func (c *Cluster) Install(t testing.TB, values Values) {
	t.Helper()
	require.NoError(t, c.TryInstall(t, values))
	c.WaitReady(t)
}

// TryInstall is Install for values that may be refused or never get ready: it does not wait.
func (c *Cluster) TryInstall(t testing.TB, values Values) error {
	t.Helper()
	if released := os.Getenv("JOBCACHE_RELEASED"); released != "" { // see hack/with-sandbox
		return c.TryInstallReleased(t, released, values)
	}
	return install(t, RepositoryPath("charts/jobcache"), values)
}

// TryInstallReleased is TryInstall for the last release, given the directory that hack/released prints.
// The sandbox must have its image. Values that its chart does not know are ignored.
func (c *Cluster) TryInstallReleased(t testing.TB, directory string, values Values) error {
	t.Helper()
	return install(t, filepath.Join(directory, "charts/jobcache"), values, "--set", "image.tag=released", "--skip-schema-validation")
}

func install(t testing.TB, chart string, values Values, flags ...string) error {
	t.Helper()
	require.False(t, OnOwnCluster(), "this is only for the sandbox")
	encoded, err := json.Marshal(values)
	require.NoError(t, err)
	file := filepath.Join(t.TempDir(), "values.json")
	require.NoError(t, os.WriteFile(file, encoded, 0o600))
	_, err = Run("helm", append([]string{"upgrade", "--install", Release, chart,
		"--namespace", Release, "--create-namespace", "--reset-values", "--values", file}, flags...)...)
	return err
}

// WaitReady waits until the release's Deployments and DaemonSets have rolled out, one of its controllers is the leader,
// and kubelet has registered each agent's driver.
func (c *Cluster) WaitReady(t testing.TB) {
	t.Helper()
	Eventually(t, "jobcache to be ready", func(ctx context.Context) error {
		if err := errors.Join(c.rolledOut(ctx), c.checkLeader(ctx)); err != nil {
			return err
		}
		agents, err := c.componentPods(ctx, "agent")
		if err != nil {
			return err
		}
		for _, agent := range agents {
			var node storagev1.CSINode
			if err := c.Client.Get(ctx, client.ObjectKey{Name: agent.Spec.NodeName}, &node); client.IgnoreNotFound(err) != nil {
				return err
			} else if err != nil {
				continue // a removed node, whose pod awaits collection
			}
			if !slices.ContainsFunc(node.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == driverName }) {
				return fmt.Errorf("the driver is not registered on %s", node.Name)
			}
		}
		return nil
	})
}

func (c *Cluster) rolledOut(ctx context.Context) error {
	var deployments appsv1.DeploymentList
	var daemonSets appsv1.DaemonSetList
	for _, list := range []client.ObjectList{&deployments, &daemonSets} {
		if err := c.Client.List(ctx, list, client.InNamespace(Release)); err != nil {
			return err
		}
	}
	if len(deployments.Items) == 0 || len(daemonSets.Items) == 0 {
		return fmt.Errorf("%w: the chart is not installed", ErrGiveUp)
	}
	for _, d := range deployments.Items {
		s, want := d.Status, *d.Spec.Replicas
		if s.ObservedGeneration < d.Generation || s.Replicas != want || s.UpdatedReplicas != want || s.AvailableReplicas != want {
			return fmt.Errorf("deployment %s wants %d replicas, and has %d updated and %d available",
				d.Name, want, s.UpdatedReplicas, s.AvailableReplicas)
		}
	}
	for _, d := range daemonSets.Items {
		s, want := d.Status, d.Status.DesiredNumberScheduled
		rolling := d.Spec.UpdateStrategy.Type == appsv1.RollingUpdateDaemonSetStrategyType
		if s.ObservedGeneration < d.Generation || s.NumberAvailable != want || rolling && s.UpdatedNumberScheduled != want {
			return fmt.Errorf("daemon set %s wants %d pods, and has %d updated and %d available",
				d.Name, want, s.UpdatedNumberScheduled, s.NumberAvailable)
		}
	}
	return nil
}

// checkLeader fails while the leader's lease belongs to a controller that has gone or is being deleted.
func (c *Cluster) checkLeader(ctx context.Context) error {
	var lease coordinationv1.Lease
	controllers, err := c.componentPods(ctx, "controller")
	key := client.ObjectKey{Namespace: Release, Name: "jobcache-controller"}
	if err := errors.Join(err, c.Client.Get(ctx, key, &lease)); err != nil {
		return err
	}
	holder := ptr.Deref(lease.Spec.HolderIdentity, "")
	leads := func(pod corev1.Pod) bool { // A holder begins with its host name.
		return strings.HasPrefix(holder, pod.Name) || pod.Spec.HostNetwork && strings.HasPrefix(holder, pod.Spec.NodeName+"_")
	}
	if !slices.ContainsFunc(controllers, leads) {
		return fmt.Errorf("the leader is %q", holder)
	}
	return nil
}

func (c *Cluster) componentPods(ctx context.Context, component string) ([]corev1.Pod, error) {
	var pods corev1.PodList
	err := c.Client.List(ctx, &pods, client.InNamespace(Release), client.MatchingLabels{nameLabel: Release, componentLabel: component})
	return slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool { return pod.DeletionTimestamp != nil }), err
}

// Controllers returns the controller's pods, except those being deleted.
func (c *Cluster) Controllers(t testing.TB) []corev1.Pod {
	t.Helper()
	pods, err := c.componentPods(context.Background(), "controller")
	require.NoError(t, err)
	return pods
}

// Agent waits until a node has a ready agent, and returns its pod.
func (c *Cluster) Agent(t testing.TB, node string) *corev1.Pod {
	t.Helper()
	var found *corev1.Pod
	Eventually(t, "the agent on "+node, func(ctx context.Context) error {
		agents, err := c.componentPods(ctx, "agent")
		if err != nil {
			return err
		}
		for i := range agents {
			found = &agents[i]
			if found.Spec.NodeName == node && podReady(found) {
				return nil
			}
		}
		return fmt.Errorf("none of %d agents is ready there", len(agents))
	})
	return found
}

// CSISocket returns the machine's path of the socket on which a node's agent serves kubelet.
func (c *Cluster) CSISocket(node string) string {
	return c.NodeFile(node, "/var/lib/kubelet/plugins_registry/"+driverName+".sock")
}

// PeakMiB returns the most memory that the process of a pod's first container has had resident.
func (c *Cluster) PeakMiB(t testing.TB, pod *corev1.Pod) float64 {
	t.Helper()
	pid := c.ContainerPID(t, pod.Spec.NodeName, pod.Namespace, pod.Name, pod.Spec.Containers[0].Name)
	peak := c.OnNode(t, pod.Spec.NodeName, `awk '$1 == "VmHWM:" { printf $2 }' "/proc/$1/status"`, strconv.Itoa(pid))
	kibibytes, err := strconv.ParseFloat(peak, 64)
	require.NoError(t, err)
	return kibibytes / 1024
}

// KillAgent sends SIGKILL to a node's agent, and returns once the process is gone. kubelet restarts the
// container, after a back-off of 10 s or more if it has died before; deleting the pod resets that.
func (c *Cluster) KillAgent(t testing.TB, node string) {
	t.Helper()
	agent := c.Agent(t, node)
	c.Kill(t, node, c.ContainerPID(t, node, Release, agent.Name, agent.Spec.Containers[0].Name))
}
