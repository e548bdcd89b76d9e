package placement

import (
	"context"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/test/envtest"
)

func TestMain(m *testing.M) {
	log.SetLogger(logr.Discard())
	envtest.Main(m)
}

func TestAReplicaRemovesTheGateWhileADeadLeaderHoldsTheLease(t *testing.T) {
	api, namespace := envtest.Client(t, v1alpha1.AddToScheme), envtest.Namespace(t)
	named := metav1.ObjectMeta{Namespace: namespace, Name: "test"}
	require.NoError(t, api.Create(t.Context(), &coordinationv1.Lease{ObjectMeta: named, Spec: coordinationv1.LeaseSpec{
		HolderIdentity: new("dead"), LeaseDurationSeconds: new(int32(3600)), RenewTime: new(metav1.NowMicro()),
	}}))
	mgr, err := manager.New(envtest.Config(t), manager.Options{
		Scheme: api.Scheme(), LeaderElection: true, LeaderElectionID: named.Name, LeaderElectionNamespace: namespace,
		Metrics: metricsserver.Options{BindAddress: "0"}, Controller: config.Controller{SkipNameValidation: new(true)},
	})
	require.NoError(t, err)
	placer := &Placer{Client: kube.Client{Client: mgr.GetClient()}, Events: &events.FakeRecorder{}}
	require.NoError(t, placer.Setup(mgr))
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan error)
	go func() { stopped <- mgr.Start(ctx) }()
	defer func() { stop(); <-stopped }()

	decided := testutil.ToFloat64(decisions.WithLabelValues(basisNone))
	pod := &corev1.Pod{ObjectMeta: named, Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "task", Image: "task"}}}}
	Admit(pod, v1alpha1.SoftAffinity)
	created := time.Now()
	require.NoError(t, api.Create(t.Context(), pod))
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		var now corev1.Pod
		require.NoError(c, api.Get(t.Context(), client.ObjectKeyFromObject(pod), &now))
		require.Empty(c, now.Spec.SchedulingGates)
		require.Equal(c, decided+1, testutil.ToFloat64(decisions.WithLabelValues(basisNone)))
	}, 2*time.Minute, 50*time.Millisecond)
	assert.GreaterOrEqual(t, time.Since(created), maxWait, "the leader has its turn first")
	assert.False(t, placer.isLeader())
}

func TestABindingCountsOnceAndOnlyWithAPreference(t *testing.T) {
	pod := func(preference, node string) *corev1.Pod {
		return &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{v1alpha1.AnnotationPreferredNodes: preference}},
			Spec:       corev1.PodSpec{NodeName: node},
		}
	}
	preferred, other := testutil.ToFloat64(boundToPreferred), testutil.ToFloat64(boundToOther)
	for _, binding := range [][2]string{{"a,b", "a"}, {"a,b", "b"}, {"a,b", "c"}, {"", "a"}} {
		waiting, bound := pod(binding[0], ""), pod(binding[0], binding[1])
		countBinding(waiting, waiting)
		countBinding(waiting, bound)
		countBinding(bound, bound)
	}
	assert.Equal(t, preferred+2, testutil.ToFloat64(boundToPreferred))
	assert.Equal(t, other+1, testutil.ToFloat64(boundToOther))
}
