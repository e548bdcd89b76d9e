//go:build bench

package scale

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/test/envtest"
)

// life is what the watch showed of one pod.
type life struct {
	asked, stored, ungated, bound time.Time
	// pod is as it was bound.
	pod *corev1.Pod
	// started gets the outcome of its start.
	started chan error
}

// kubelets plays every node's kubelet and agent: it asks the broker for a bound pod's revision, and then reports the pod as running.
type kubelets struct {
	*cluster
	broker *http.Client
	lives  sync.Map
}

func (c *cluster) startKubelets(b *testing.B) *kubelets {
	roots := x509.NewCertPool()
	require.True(b, roots.AppendCertsFromPEM(c.caBundle))
	k := &kubelets{cluster: c, broker: &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}}}
	watches, err := cache.New(envtest.Config(b), cache.Options{})
	require.NoError(b, err)
	pods, err := watches.GetInformer(b.Context(), &corev1.Pod{})
	require.NoError(b, err)
	_, err = pods.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		AddFunc:    func(pod any) { k.see(b.Context(), pod.(*corev1.Pod)) },
		UpdateFunc: func(_, pod any) { k.see(b.Context(), pod.(*corev1.Pod)) },
	})
	require.NoError(b, err)
	go func() { _ = watches.Start(b.Context()) }()
	require.True(b, watches.WaitForCacheSync(b.Context()))
	return k
}

// run creates pods as fast as the API server takes them, and returns their lives once all run.
func (k *kubelets) run(b *testing.B, pods ...*corev1.Pod) []*life {
	lives := make([]*life, len(pods))
	parallel(b, len(pods), func(i int) error {
		lives[i] = &life{asked: time.Now(), started: make(chan error, 1)}
		k.lives.Store(pods[i].Name, lives[i])
		return k.api.Create(b.Context(), pods[i])
	})
	timeout := time.After(patience)
	for i, l := range lives {
		select {
		case err := <-l.started:
			require.NoError(b, err, pods[i].Name)
		case <-timeout:
			b.Fatalf("pod %s has not started", pods[i].Name)
		}
	}
	return lives
}

func (k *kubelets) see(ctx context.Context, pod *corev1.Pod) {
	value, waiting := k.lives.Load(pod.Name)
	if !waiting {
		return
	}
	l, now := value.(*life), time.Now()
	if l.stored.IsZero() {
		l.stored = now
	}
	if l.ungated.IsZero() && len(pod.Spec.SchedulingGates) == 0 {
		l.ungated = now
	}
	if pod.Spec.NodeName != "" {
		l.bound, l.pod = now, pod
		k.lives.Delete(pod.Name)
		go func() { l.started <- k.start(ctx, pod) }()
	}
}

func (k *kubelets) start(ctx context.Context, pod *corev1.Pod) error {
	if jobCache := pod.Labels[v1alpha1.LabelUse]; jobCache != "" {
		claim := brokerapi.Claim{Namespace: pod.Namespace, JobCache: jobCache, Pod: pod.Name, PodUID: string(pod.UID)}
		var assignment brokerapi.Assignment
		err := k.call(ctx, pod.Spec.NodeName, brokerapi.PathAssign, brokerapi.AssignmentRequest{Claim: claim}, &assignment)
		if err == nil && assignment.MustCommit {
			err = k.call(ctx, pod.Spec.NodeName, brokerapi.PathCommitPin, brokerapi.CommitPinRequest{Claim: claim, Serial: assignment.Serial}, &struct{}{})
		}
		if err != nil {
			return err
		}
	}
	return k.api.Status().Patch(ctx, pod.DeepCopy(), client.RawPatch(types.MergePatchType, []byte(`{"status":{"phase":"Running"}}`)))
}

func (k *kubelets) call(ctx context.Context, node, path string, in, out any) error {
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, k.url(path), bytes.NewReader(body))
	if err != nil {
		return err
	}
	token, _ := k.tokens.Load(node)
	request.Header.Set("Authorization", "Bearer "+token.(string))
	response, err := k.broker.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK {
		return json.NewDecoder(response.Body).Decode(out)
	}
	var refusal brokerapi.Error
	if json.NewDecoder(response.Body).Decode(&refusal) == nil && refusal.Reason == brokerapi.Pending {
		return k.call(ctx, node, path, in, out)
	}
	return fmt.Errorf("%s: %s: %s", path, response.Status, refusal.Message)
}
