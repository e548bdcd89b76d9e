package chart

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
)

func TestJobCachesAreReadByEditorsAndNotByViewers(t *testing.T) {
	objects := Render(t)
	verbs := map[string][]string{}
	for name := range objects {
		if !strings.HasPrefix(name, "ClusterRole/") {
			continue
		}
		var role rbacv1.ClusterRole
		objects.Get(t, name, &role)
		for _, target := range []string{"view", "edit"} {
			if role.Labels["rbac.authorization.k8s.io/aggregate-to-"+target] == "true" {
				for _, rule := range role.Rules {
					if !slices.Equal(rule.Resources, []string{"sharedjobcaches"}) {
						verbs[target] = append(verbs[target], rule.Verbs...)
					}
				}
			}
		}
	}
	assert.Empty(t, verbs["view"])
	assert.Subset(t, verbs["edit"], []string{"get", "list", "watch", "create"})
}

func TestCredentialsInValuesAreOnlyInSecrets(t *testing.T) {
	objects := Render(t, "--set-json",
		`sources={"baseURI": "https://me:hunter2@example.org/?sig=hunter2", "proxy": "http://me:hunter2@proxy"}`)
	for name, object := range objects {
		assert.NotContains(t, string(object), "hunter2", name)
	}
	var secret corev1.Secret
	objects.Get(t, "Secret/jobcache-sources", &secret)
	assert.Equal(t, "https://me:hunter2@example.org/?sig=hunter2", string(secret.Data["baseURI"]))
	before := podOf(t, Render(t), "controller").Annotations
	after := podOf(t, Render(t, "--set", "sources.baseURI=s3://b/"), "controller").Annotations
	assert.NotEqual(t, before, after, "a new baseURI restarts the controller")
}

func TestTheQuotaNamesEverySystemPriorityClass(t *testing.T) {
	assert.Equal(t, "system-cluster-critical", podOf(t, Render(t), "controller").Spec.PriorityClassName)
	for values, want := range map[string][]string{
		"verbosity=0":                                                {"system-node-critical", "system-cluster-critical"},
		"agent.priorityClassName=high":                               {"system-cluster-critical"},
		"controller.priorityClassName=":                              {"system-node-critical"},
		"controller.priorityClassName=system-node-critical":          {"system-node-critical"},
		"agent.priorityClassName=,controller.priorityClassName=high": nil,
	} {
		objects := Render(t, "--set", values)
		if want == nil {
			assert.NotContains(t, objects, "ResourceQuota/jobcache-agent")
			continue
		}
		var quota corev1.ResourceQuota
		objects.Get(t, "ResourceQuota/jobcache-agent", &quota)
		require.Len(t, quota.Spec.ScopeSelector.MatchExpressions, 1)
		assert.ElementsMatch(t, want, quota.Spec.ScopeSelector.MatchExpressions[0].Values, values)
	}
}

func TestTheLastUninstallHookNeedsNoQuota(t *testing.T) {
	var job batchv1.Job
	Render(t).Get(t, "Job/jobcache-uninstall-clean", &job)
	assert.Empty(t, job.Spec.Template.Spec.PriorityClassName, "the quota has been deleted by then")
	Render(t, "--set", "controller.priorityClassName=high").Get(t, "Job/jobcache-uninstall-clean", &job)
	assert.Equal(t, "high", job.Spec.Template.Spec.PriorityClassName)
}
