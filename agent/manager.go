package agent

import (
	"context"
	"errors"
	"math"
	"net/http"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
)

// newManager returns a manager that sees only this node and the reports on it. It starts and waits without
// an API server, so that an agent that restarts during an outage still mounts and unmounts.
func newManager(restConfig *rest.Config, options Options) (manager.Manager, error) {
	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), admissionv1.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	mapper := meta.NewDefaultRESTMapper(nil)
	mapper.Add(corev1.SchemeGroupVersion.WithKind("Node"), meta.RESTScopeRoot)
	mapper.Add(admissionv1.SchemeGroupVersion.WithKind("MutatingWebhookConfiguration"), meta.RESTScopeRoot)
	mapper.Add(v1alpha1.GroupVersion.WithKind("CacheEntry"), meta.RESTScopeRoot)
	mapper.Add(v1alpha1.GroupVersion.WithKind("NodeCache"), meta.RESTScopeRoot)
	return manager.New(restConfig, manager.Options{
		Scheme:         scheme,
		MapperProvider: func(*rest.Config, *http.Client) (meta.RESTMapper, error) { return mapper, nil },
		Controller:     config.Controller{CacheSyncTimeout: math.MaxInt64 / 2},
		Cache: cache.Options{
			DefaultTransform: cache.TransformStripManagedFields(),
			ByObject: map[client.Object]cache.ByObject{
				&corev1.Node{}:         {Field: fields.OneTermEqualSelector("metadata.name", options.NodeName)},
				&v1alpha1.NodeCache{}:  {Field: fields.OneTermEqualSelector("metadata.name", options.NodeName)},
				&v1alpha1.CacheEntry{}: {Field: fields.OneTermEqualSelector("spec.nodeName", options.NodeName)},
			},
		},
		Metrics:                metricsserver.Options{BindAddress: options.MetricsAddress},
		HealthProbeBindAddress: options.ProbeAddress,
	})
}

// caBundle reads the CA that the controller has published for its webhook.
func caBundle(reader client.Reader) func(context.Context) ([]byte, error) {
	return func(ctx context.Context) (bundle []byte, err error) {
		var webhooks admissionv1.MutatingWebhookConfiguration
		err = reader.Get(ctx, client.ObjectKey{Name: brokerapi.WebhookConfiguration}, &webhooks)
		for _, webhook := range webhooks.Webhooks {
			bundle = append(bundle, webhook.ClientConfig.CABundle...)
		}
		return bundle, err
	}
}
