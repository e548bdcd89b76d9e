package controllers_test

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers"
	"github.com/jobcache/jobcache/controllers/certificate"
	"github.com/jobcache/jobcache/controllers/inject"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/envtest"
)

const (
	ownNamespace = "jobcache"
	loopback     = "127.0.0.1"
	// deniedHost is refused by name, before any lookup.
	deniedHost = "denied.invalid"

	patience = 90 * time.Second
	tick     = 50 * time.Millisecond
)

// cluster is what all tests share: an API server, and two replicas that have only the rights in config/rbac.
var cluster struct {
	once sync.Once
	up   bool
	// api is an administrator's client, with no cache.
	api client.WithWatch
	// replicas are the base URLs. The API server calls the first one's webhook.
	replicas [2]string
	caBundle []byte

	logMu sync.Mutex
	log   []string
}

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "12") // the tests mostly wait; the command line still wins
	logger := funcr.New(func(prefix, line string) {
		cluster.logMu.Lock()
		defer cluster.logMu.Unlock()
		cluster.log = append(cluster.log, prefix+" "+line)
	}, funcr.Options{})
	log.SetLogger(logger)
	klog.SetLogger(logger)
	slog.SetDefault(slog.New(logr.ToSlogHandler(logger))) // for net/http
	envtest.Main(m)
}

// logged returns the replicas' log lines that contain text.
func logged(text string) (lines []string) {
	cluster.logMu.Lock()
	defer cluster.logMu.Unlock()
	for _, line := range cluster.log {
		if strings.Contains(line, text) {
			lines = append(lines, line)
		}
	}
	return lines
}

func startCluster(t *testing.T) {
	envtest.Environment(t)
	cluster.once.Do(func() {
		cluster.api = envtest.Client(t, v1alpha1.AddToScheme)
		ports := [2]int{freePort(t), freePort(t)}
		for i, port := range ports {
			cluster.replicas[i] = fmt.Sprintf("https://%s:%d", loopback, port)
		}
		install(t)
		for _, port := range ports {
			runReplica(t, port)
		}
		awaitReplicas(t)
		cluster.up = true
	})
	require.True(t, cluster.up, "the controller did not start")
}

// install makes what the chart would.
func install(t *testing.T) {
	const name = "jobcache-controller"
	own := func(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Namespace: ownNamespace, Name: name} }
	subjects := []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: ownNamespace, Name: name}}
	objects := []client.Object{
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: ownNamespace}},
		&corev1.ServiceAccount{ObjectMeta: own(name)},
		&corev1.ServiceAccount{ObjectMeta: own(agentAccount)},
		&corev1.Secret{ObjectMeta: own(certificate.SecretName)},
		&rbacv1.RoleBinding{ObjectMeta: own(name), Subjects: subjects, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: name}},
		&rbacv1.ClusterRoleBinding{ObjectMeta: metav1.ObjectMeta{Name: name}, Subjects: subjects, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: name}},
		webhookConfiguration(),
	}
	roles, err := os.Open("../config/rbac/controller.yaml")
	require.NoError(t, err)
	defer roles.Close()
	for decoder := yaml.NewYAMLToJSONDecoder(bufio.NewReader(roles)); ; {
		role := &unstructured.Unstructured{}
		err := decoder.Decode(role)
		if errors.Is(err, io.EOF) {
			break
		}
		require.NoError(t, err)
		objects = append(objects, role)
	}
	for _, object := range objects {
		require.NoError(t, cluster.api.Create(t.Context(), object))
	}
}

func webhookConfiguration() *admissionv1.MutatingWebhookConfiguration {
	return &admissionv1.MutatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: brokerapi.WebhookConfiguration},
		Webhooks: []admissionv1.MutatingWebhook{{
			Name:         "inject.jobcache.dev",
			ClientConfig: admissionv1.WebhookClientConfig{URL: new(cluster.replicas[0] + inject.Path)},
			Rules: []admissionv1.RuleWithOperations{{
				Operations: []admissionv1.OperationType{admissionv1.Create},
				Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods"}},
			}},
			ObjectSelector: &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{
				{Key: v1alpha1.LabelUse, Operator: metav1.LabelSelectorOpExists},
			}},
			SideEffects: new(admissionv1.SideEffectClassNone), ReinvocationPolicy: new(admissionv1.IfNeededReinvocationPolicy),
			AdmissionReviewVersions: []string{"v1"}, TimeoutSeconds: new(int32(30)),
		}},
	}
}

func runReplica(t *testing.T, port int) {
	config := rest.AnonymousClientConfig(envtest.Config(t))
	config.BearerToken = token(t, ownNamespace, "jobcache-controller", authenticationv1.TokenRequestSpec{})
	network, err := source.NewNetwork(source.Policy{Deny: []string{deniedHost}})
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		err := controllers.Run(ctx, config, controllers.Options{
			Namespace: ownNamespace, Host: loopback, BindHost: loopback, Port: port, MetricsAddress: "0", ProbeAddress: "0",
			Network: network, Retention: 10 * time.Minute, RevisionGrace: 3 * time.Second,
		})
		if ctx.Err() == nil {
			fmt.Fprintln(os.Stderr, "a replica has ended:", err)
		}
	}()
	envtest.AtExit(func() { cancel(); <-done })
}

// awaitReplicas waits until both serve with a certificate that the API server trusts.
func awaitReplicas(t *testing.T) {
	defer func() {
		if t.Failed() {
			t.Log(strings.Join(logged(`"error"`), "\n"))
		}
	}()
	eventually(t, func(c *assert.CollectT) {
		var config admissionv1.MutatingWebhookConfiguration
		require.NoError(c, cluster.api.Get(t.Context(), client.ObjectKey{Name: brokerapi.WebhookConfiguration}, &config))
		cluster.caBundle = config.Webhooks[0].ClientConfig.CABundle
		for _, replica := range cluster.replicas {
			response, err := trusting(cluster.caBundle).Get(replica + brokerapi.PathWanted)
			require.NoError(c, err)
			require.NoError(c, response.Body.Close())
		}
		probe := newPod("probe", using(""))
		probe.Namespace = metav1.NamespaceDefault
		require.ErrorContains(c, cluster.api.Create(t.Context(), probe, client.DryRunAll), "set it to the name of a JobCache")
	})
}

func token(t *testing.T, namespace, account string, spec authenticationv1.TokenRequestSpec) string {
	t.Helper()
	request := &authenticationv1.TokenRequest{Spec: spec}
	owner := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: account}}
	require.NoError(t, cluster.api.SubResource("token").Create(t.Context(), owner, request))
	return request.Status.Token
}

func freePort(t *testing.T) int {
	listener, err := net.Listen("tcp", loopback+":0")
	require.NoError(t, err)
	defer listener.Close()
	return listener.Addr().(*net.TCPAddr).Port
}

func eventually(t *testing.T, holds func(c *assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, holds, patience, tick)
}
