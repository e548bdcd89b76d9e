// Package chart renders the Helm chart for tests, with no cluster.
package chart

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/sandbox"
)

// Objects maps KIND/NAME to an object's JSON.
type Objects map[string][]byte

// Render runs `helm template` with more arguments.
func Render(t testing.TB, args ...string) Objects {
	t.Helper()
	output, err := sandbox.Run(need.Program(t, "helm"), append([]string{
		"template", sandbox.Release, sandbox.RepositoryPath("charts/jobcache"),
		"--namespace", sandbox.Release, "--kube-version", "1.31.0",
	}, args...)...)
	require.NoError(t, err)
	objects := Objects{}
	for document := range strings.SplitSeq(output, "\n---\n") {
		encoded, err := yaml.YAMLToJSONStrict([]byte(document))
		require.NoError(t, err)
		var object metav1.PartialObjectMetadata
		require.NoError(t, json.Unmarshal(encoded, &object))
		objects[object.Kind+"/"+object.Name] = encoded
	}
	return objects
}

// Get decodes one object.
func (o Objects) Get(t testing.TB, name string, into any) {
	t.Helper()
	require.NotNil(t, o[name], "the chart has no %s", name)
	require.NoError(t, json.Unmarshal(o[name], into))
}

// Monitoring is what the chart gives to Prometheus and Grafana.
type Monitoring struct {
	PodMonitor PodMonitorSpec
	// RuleFile is the PrometheusRule's spec, which Prometheus reads as it is.
	RuleFile []byte
	Rules    []Rule
	Panels   []Panel
}

// PodMonitorSpec has the fields that the chart sets.
type PodMonitorSpec struct {
	Selector            metav1.LabelSelector
	JobLabel            string
	PodMetricsEndpoints []struct {
		Port        string
		Relabelings []struct {
			SourceLabels []string
			TargetLabel  string
		}
	}
}

// Rule is an alert.
type Rule struct{ Alert, Expr string }

// Panel is a dashboard's panel.
type Panel struct {
	Title   string
	Targets []struct{ Expr, LegendFormat string }
}

// RenderMonitoring renders the chart with all monitoring objects enabled.
func RenderMonitoring(t testing.TB) Monitoring {
	t.Helper()
	objects := Render(t, "--set", "podMonitor.enabled=true,prometheusRule.enabled=true,grafanaDashboard.enabled=true")
	var (
		podMonitor struct{ Spec PodMonitorSpec }
		rule       struct{ Spec json.RawMessage }
		configMap  struct{ Data map[string]string }
		ruleFile   struct{ Groups []struct{ Rules []Rule } }
		dashboard  struct{ Panels []Panel }
	)
	objects.Get(t, "PodMonitor/jobcache", &podMonitor)
	objects.Get(t, "PrometheusRule/jobcache", &rule)
	objects.Get(t, "ConfigMap/jobcache-dashboard", &configMap)
	require.NoError(t, json.Unmarshal(rule.Spec, &ruleFile))
	require.NoError(t, json.Unmarshal([]byte(configMap.Data["jobcache.json"]), &dashboard))
	require.Len(t, ruleFile.Groups, 1)
	require.NotEmpty(t, dashboard.Panels)
	return Monitoring{PodMonitor: podMonitor.Spec, RuleFile: rule.Spec, Rules: ruleFile.Groups[0].Rules, Panels: dashboard.Panels}
}
