package placement

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
)

var (
	gateSeconds = promauto.With(metrics.Registry).NewHistogram(prometheus.HistogramOpts{
		Name:    "jobcache_placement_gate_seconds",
		Help:    "Time from a pod's placement gate becoming its last until it was lifted.",
		Buckets: []float64{.005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10},
	})
	decisions = promauto.With(metrics.Registry).NewCounterVec(prometheus.CounterOpts{
		Name: "jobcache_placement_decisions_total",
		Help: "Pods whose gate was lifted, by what their preference rests on: section, bytes, room or none.",
	}, []string{"basis"})
	bindings = promauto.With(metrics.Registry).NewCounterVec(prometheus.CounterOpts{
		Name: "jobcache_placement_landings_total",
		Help: "Pods with a preference that were bound, by whether to a preferred node or another.",
	}, []string{"landed"})

	boundToPreferred = bindings.WithLabelValues("preferred")
	boundToOther     = bindings.WithLabelValues("other")
)

// countBinding counts a pod that has preferred nodes, at the update that binds it to a node.
func countBinding(before, after *corev1.Pod) {
	switch nodes := preferredNodes(after); {
	case before.Spec.NodeName != "" || after.Spec.NodeName == "" || len(nodes) == 0:
	case slices.Contains(nodes, after.Spec.NodeName):
		boundToPreferred.Inc()
	default:
		boundToOther.Inc()
	}
}
