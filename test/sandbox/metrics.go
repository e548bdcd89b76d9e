package sandbox

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Metrics maps a series, written `name` or `name{a="x", b="y"}` with its labels in order, to its value.
type Metrics map[string]float64

// Sum adds up the series of a name that have all the given labels, each written `key="value"`.
func (m Metrics) Sum(name string, labels ...string) float64 {
	var sum float64
	for series, value := range m {
		seriesName, seriesLabels, _ := strings.Cut(strings.TrimSuffix(series, "}"), "{")
		lacks := func(label string) bool { return !strings.Contains(", "+seriesLabels, ", "+label) }
		if seriesName == name && !slices.ContainsFunc(labels, lacks) {
			sum += value
		}
	}
	return sum
}

// Metrics scrapes a pod's port 8080.
func (c *Cluster) Metrics(t testing.TB, pod *corev1.Pod) Metrics {
	t.Helper()
	var metrics Metrics
	Eventually(t, "the metrics of "+pod.Name, func(ctx context.Context) (err error) {
		var current corev1.Pod // a reboot changes its address
		if err := c.Client.Get(ctx, client.ObjectKeyFromObject(pod), &current); err != nil {
			return err
		}
		if current.Status.PodIP == "" {
			return fmt.Errorf("it is %s, with no address", current.Status.Phase)
		}
		metrics, err = scrape(ctx, "http://"+net.JoinHostPort(current.Status.PodIP, "8080")+"/metrics")
		return err
	})
	return metrics
}

func scrape(ctx context.Context, url string) (Metrics, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	request.Close = true // A reused connection would hang after StopNode.
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s answered %s", url, response.Status)
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(response.Body)
	if err != nil {
		return nil, err
	}
	metrics := Metrics{}
	for _, family := range families {
		samples, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, family)
		if err != nil {
			return nil, err
		}
		for _, sample := range samples {
			metrics[sample.Metric.String()] = float64(sample.Value)
		}
	}
	return metrics, nil
}
