// Package agents finds jobcache's own pods, and reads the agents' metrics.
package agents

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const (
	scrapeTimeout = 10 * time.Second
	scrapesAtOnce = 32
)

// Ours selects the objects that the chart creates.
var Ours = client.MatchingLabels{"app.kubernetes.io/name": "jobcache"}

// Pods returns a component's pods, in whichever namespace they are.
func Pods(ctx context.Context, c client.Reader, component string) ([]corev1.Pod, error) {
	var list corev1.PodList
	err := c.List(ctx, &list, Ours, client.MatchingLabels{"app.kubernetes.io/component": component})
	return list.Items, err
}

// Ready reports whether a pod passes its probes.
func Ready(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(condition corev1.PodCondition) bool {
		return condition.Type == corev1.PodReady && condition.Status == corev1.ConditionTrue
	})
}

// Scraper returns a pod's metrics, in Prometheus's text format.
type Scraper func(context.Context, *rest.Config, *corev1.Pod) ([]byte, error)

// ThroughAPIServer is the Scraper that works from outside the cluster.
func ThroughAPIServer(ctx context.Context, config *rest.Config, pod *corev1.Pod) ([]byte, error) {
	core, err := corev1client.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	return core.Pods(pod.Namespace).ProxyGet("http", pod.Name, "8080", "/metrics", nil).DoRaw(ctx)
}

// Metrics are the metrics of one agent.
type Metrics struct {
	Pod *corev1.Pod
	// Err is set if the metrics could not be read.
	Err     error
	samples model.Vector
}

// All scrapes each pod.
func (scrape Scraper) All(ctx context.Context, config *rest.Config, pods []corev1.Pod) []Metrics {
	all := make([]Metrics, len(pods))
	var group errgroup.Group
	group.SetLimit(scrapesAtOnce)
	for i := range pods {
		group.Go(func() error {
			all[i].Pod = &pods[i]
			all[i].samples, all[i].Err = scrape.one(ctx, config, &pods[i])
			return nil
		})
	}
	_ = group.Wait() // Each error is in its node's Metrics.
	return all
}

func (scrape Scraper) one(
	ctx context.Context, config *rest.Config, pod *corev1.Pod,
) (samples model.Vector, err error) {
	if !Ready(pod) {
		return nil, fmt.Errorf("the agent %s is not ready", pod.Name)
	}
	ctx, cancel := context.WithTimeout(ctx, scrapeTimeout)
	defer cancel()
	text, err := scrape(ctx, config, pod)
	if err != nil {
		return nil, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	for _, family := range families {
		more, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, family)
		if err != nil {
			return nil, err
		}
		samples = append(samples, more...)
	}
	return samples, nil
}

// By sums the series of jobcache_NAME for each value of a label.
func (m Metrics) By(name, label string) map[string]int64 {
	sums := map[string]int64{}
	for _, sample := range m.samples {
		if string(sample.Metric[model.MetricNameLabel]) == "jobcache_"+name {
			sums[string(sample.Metric[model.LabelName(label)])] += int64(sample.Value)
		}
	}
	return sums
}

// Sum adds up all the series of jobcache_NAME.
func (m Metrics) Sum(name string) int64 { return m.By(name, "")[""] }
