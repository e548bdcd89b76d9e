//go:build examples

package examples

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/chart"
	"github.com/jobcache/jobcache/test/daemon"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/sandbox"
)

var (
	grafanaVariables = strings.NewReplacer("$__rate_interval", "10m", "$__range", "10m", "$node", "n1|n2")
	legendLabel      = regexp.MustCompile(`{{(\w+)}}`)
	threshold        = regexp.MustCompile(` (==|>|<) [\d.]+$`)
)

func TestMonitoring(t *testing.T) {
	u, monitoring := newUser(t), chart.RenderMonitoring(t)
	prometheus := startPrometheus(t, monitoring)
	// Rates need a sample from before the traffic.
	prometheus.await(t, fmt.Sprintf(`sum(up{job="jobcache"}) == %d`, len(u.Nodes(t))+len(u.Controllers(t))))

	u.kubectl("annotate", "namespace", u.ns, v1alpha1.AnnotationQuota+"=50%")
	table := v1alpha1.File{Item: v1alpha1.Item{URI: u.Origin(t).Put("table", make([]byte, 1<<20))}}
	u.Create(t, &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: u.ns, Name: "table"}, Spec: v1alpha1.JobCacheSpec{Files: []v1alpha1.File{table}}})
	u.RunPod(t, sandbox.Pod(u.ns, "miss", "true", sandbox.Use("table")))
	u.kubectl("wait", "--for", "jsonpath={.status.nodeCounts.ready}=1", "jc/table", "--timeout", "3m")
	u.RunPod(t, sandbox.Pod(u.ns, "hit", "true", sandbox.Use("table")))
	prometheus.await(t, `rate(jobcache_placement_landings_total{landed="preferred"}[10m]) > 0`)

	for _, panel := range monitoring.Panels {
		for _, target := range panel.Targets {
			series := prometheus.await(t, grafanaVariables.Replace(target.Expr))[0].Metric
			for _, label := range legendLabel.FindAllStringSubmatch(target.LegendFormat, -1) {
				assert.Contains(t, series, model.LabelName(label[1]), panel.Title)
			}
		}
	}
	for _, rule := range monitoring.Rules {
		require.Regexp(t, threshold, rule.Expr)
		prometheus.await(t, threshold.ReplaceAllString(rule.Expr, ""))
		firing, err := prometheus.query(t.Context(), rule.Expr)
		require.NoError(t, err)
		assert.Empty(t, firing, "%s, on a healthy cluster", rule.Alert)
	}
	clashes, err := prometheus.query(t.Context(), `{exported_node!=""} or {exported_component!=""} or {exported_job!=""}`)
	require.NoError(t, err)
	assert.Empty(t, clashes, "Prometheus renames a metric's label that the PodMonitor also sets")
}

// scrapeConfig does the Prometheus operator's part.
func scrapeConfig(monitor chart.PodMonitorSpec) map[string]any {
	endpoint := monitor.PodMetricsEndpoints[0]
	jobLabel := "__meta_kubernetes_pod_label_" + strings.NewReplacer(".", "_", "/", "_").Replace(monitor.JobLabel)
	relabelings := []map[string]any{
		{"source_labels": []string{"__meta_kubernetes_pod_container_port_name"}, "action": "keep", "regex": endpoint.Port},
		{"source_labels": []string{jobLabel}, "target_label": "job"},
	}
	for _, relabeling := range endpoint.Relabelings {
		relabelings = append(relabelings, map[string]any{"source_labels": relabeling.SourceLabels, "target_label": relabeling.TargetLabel})
	}
	return map[string]any{
		"job_name": "podMonitor", "scrape_interval": "3s", "relabel_configs": relabelings,
		"kubernetes_sd_configs": []map[string]any{{
			"role": "pod", "kubeconfig_file": os.Getenv("KUBECONFIG"), "namespaces": map[string]any{"names": []string{sandbox.Release}},
			"selectors": []map[string]any{{"role": "pod", "label": metav1.FormatLabelSelector(&monitor.Selector)}},
		}},
	}
}

// prometheusServer is an address.
type prometheusServer string

func startPrometheus(t *testing.T, monitoring chart.Monitoring) prometheusServer {
	t.Helper()
	dir := t.TempDir()
	config, err := json.Marshal(map[string]any{"rule_files": []string{"rules.json"}, "scrape_configs": []any{scrapeConfig(monitoring.PodMonitor)}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(dir+"/config.json", config, 0o600))
	require.NoError(t, os.WriteFile(dir+"/rules.json", monitoring.RuleFile, 0o600))
	free, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, free.Close())

	server := prometheusServer(free.Addr().String())
	cmd := exec.Command(need.Program(t, "prometheus"), "--config.file", dir+"/config.json", "--storage.tsdb.path", dir+"/data", "--web.listen-address", string(server))
	daemon.Run(t, cmd, func() bool {
		_, err := server.query(t.Context(), "up")
		return err == nil
	})
	return server
}

// query leaves out the samples that are not numbers, as 0/0 is not.
func (p prometheusServer) query(ctx context.Context, expression string) (model.Vector, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+string(p)+"/api/v1/query?query="+url.QueryEscape(expression), nil)
	if err != nil {
		return nil, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var answer struct {
		Error string
		Data  struct{ Result model.Vector }
	}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil {
		return nil, err
	} else if answer.Error != "" {
		return nil, fmt.Errorf("%w: %s", sandbox.ErrGiveUp, answer.Error)
	}
	return slices.DeleteFunc(answer.Data.Result, func(sample *model.Sample) bool { return math.IsNaN(float64(sample.Value)) }), nil
}

func (p prometheusServer) await(t *testing.T, expression string) (samples model.Vector) {
	t.Helper()
	sandbox.Eventually(t, "data", func(ctx context.Context) (err error) {
		if samples, err = p.query(ctx, expression); err == nil && len(samples) == 0 {
			return fmt.Errorf("%s has none", expression)
		}
		return err
	})
	return samples
}
