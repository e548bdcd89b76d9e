//go:build examples

package examples

import (
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/origin"
)

const sparkEnv = "pyspark-env.tar.gz"

type sparkUser struct {
	*user
	dir   string
	files *origin.Server
}

func newSparkUser(t *testing.T) *sparkUser {
	u := &sparkUser{user: newUser(t)}
	u.files = u.Origin(t)
	u.dir = u.checkOut("pyspark", map[string]string{"https://files.example.org/": u.files.URL("/"), "apache/spark:4.1.2": image})
	u.files.PutFile(sparkEnv, input(t, sparkEnv))
	u.files.PutFile("totals.py", u.dir+"/totals.py")
	u.kubectl("apply", "-f", u.dir+"/rbac.yaml")
	return u
}

func TestPySpark(t *testing.T) {
	u := newSparkUser(t)
	u.kubectl("apply", "-f", u.dir+"/jobcache.yaml")
	driver, executors := u.submit("local:///jobcache/totals.py")

	assert.Subset(t, lines(u.Logs(t, driver)), promised(t, u.dir))
	require.NotEmpty(t, driver.Labels[v1alpha1.LabelJobID])
	for _, executor := range executors {
		assert.Equal(t, driver.Labels[v1alpha1.LabelJobID], executor.Labels[v1alpha1.LabelJobID], "an executor is of its driver's job")
	}
	assert.Less(t, u.copiesSent(), 2.1, "one for each node at most")
}

// This is the same application as Spark's manual would run it, to time beside the example.
func TestPySparkWithItsOwnArchives(t *testing.T) {
	u := newSparkUser(t)
	conf := slices.DeleteFunc(lines(read(t, u.dir+"/spark.conf")), func(line string) bool { return strings.Contains(line, "jobcache") })
	require.NoError(t, os.WriteFile(u.dir+"/spark.conf", []byte(strings.Join(conf, "\n")), 0o600))
	driver, _ := u.submit("--archives", u.files.URL(sparkEnv)+"#env", "--conf", "spark.pyspark.python=./env/bin/python", u.files.URL("totals.py"))

	assert.Contains(t, u.Logs(t, driver), promised(t, u.dir)[0])
}

// submit runs the README's spark-submit until the application has succeeded, and logs how long it took.
func (u *sparkUser) submit(args ...string) (driver *corev1.Pod, executors []corev1.Pod) {
	u.t.Helper()
	home := input(u.t, "spark")
	submit := exec.CommandContext(u.t.Context(), home+"/bin/spark-submit", slices.Concat([]string{
		"--master", "k8s://" + u.Config.Host, "--deploy-mode", "cluster", "--properties-file", u.dir + "/spark.conf",
		"--conf", "spark.kubernetes.namespace=" + u.ns,
		"--conf", "spark.kubernetes.submission.waitAppCompletion=false",
		"--conf", "spark.kubernetes.executor.deleteOnTermination=false", // for their logs
	}, args)...)
	submit.Env = append(os.Environ(), "SPARK_HOME="+home, "SPARK_LOCAL_IP=127.0.0.1", "KUBECONFIG="+u.kubeconfig())
	output, err := submit.CombinedOutput()
	require.NoError(u.t, err, "%s", output)

	drivers := u.sparkPods("driver")
	require.Len(u.t, drivers, 1)
	driver = &drivers[0]
	// On a busy machine, --archives takes about as long as the sandbox's own waits last.
	u.kubectl("wait", "--for", "jsonpath={.status.containerStatuses[0].state.terminated.reason}", "pod/"+driver.Name, "--timeout", "9m")
	u.WaitPhase(u.t, driver, corev1.PodSucceeded)
	executors = u.sparkPods("executor")
	require.GreaterOrEqual(u.t, len(executors), 2)
	u.t.Logf("executor start %s, whole application %s, copies of the archive sent %.1f", u.executorStart(executors),
		driver.Status.ContainerStatuses[0].State.Terminated.FinishedAt.Sub(driver.CreationTimestamp.Time), u.copiesSent())
	return driver, executors
}

// kubeconfig has only the rights of the example's service account.
func (u *sparkUser) kubeconfig() string {
	u.t.Helper()
	path := u.dir + "/kubeconfig"
	require.NoError(u.t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{
			"sandbox": {Server: u.Config.Host, CertificateAuthority: u.Config.CAFile, CertificateAuthorityData: u.Config.CAData},
		},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"spark": {Token: strings.TrimSpace(u.kubectl("create", "token", "spark"))}},
		Contexts:       map[string]*clientcmdapi.Context{"spark": {Cluster: "sandbox", AuthInfo: "spark"}},
		CurrentContext: "spark",
	}, path))
	return path
}

func (u *sparkUser) sparkPods(role string) []corev1.Pod {
	u.t.Helper()
	var pods corev1.PodList
	require.NoError(u.t, u.Client.List(u.t.Context(), &pods, client.InNamespace(u.ns), client.MatchingLabels{"spark-role": role}))
	return pods.Items
}

var finishedTask = regexp.MustCompile(`(?m)^(\S+) .* Finished task `)

// executorStart is the shortest time from an executor pod's creation to the end of its first Python task.
func (u *sparkUser) executorStart(executors []corev1.Pod) time.Duration {
	u.t.Helper()
	var times []time.Duration
	for _, executor := range executors {
		if line := finishedTask.FindStringSubmatch(u.kubectl("logs", "--timestamps", executor.Name)); line != nil {
			finished, err := time.Parse(time.RFC3339Nano, line[1])
			require.NoError(u.t, err)
			times = append(times, finished.Sub(executor.CreationTimestamp.Time))
		}
	}
	require.NotEmpty(u.t, times, "no executor finished a task")
	return slices.Min(times).Truncate(time.Second) // as the creation time is
}

func (u *sparkUser) copiesSent() float64 {
	u.t.Helper()
	archive, err := os.Stat(input(u.t, sparkEnv))
	require.NoError(u.t, err)
	return float64(u.files.Sent(sparkEnv).Bytes) / float64(archive.Size())
}
