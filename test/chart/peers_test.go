package chart

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	networkingv1 "k8s.io/api/networking/v1"
)

func TestOnlyAgentsReachThePeerPort(t *testing.T) {
	objects := Render(t, "--set", "networkPolicy.enabled=true")
	agent := podOf(t, objects, "agent")
	require.Contains(t, agent.Spec.Containers[0].Args, "--peer-address=:7443")
	require.Contains(t, objects, "Service/jobcache-peers")

	var policy networkingv1.NetworkPolicy
	objects.Get(t, "NetworkPolicy/jobcache-agent", &policy)
	assert.Subset(t, agent.Labels, policy.Spec.PodSelector.MatchLabels)
	var admitted [][]networkingv1.NetworkPolicyPeer
	for _, rule := range policy.Spec.Ingress {
		require.NotEmpty(t, rule.Ports, "such a rule opens every port")
		for _, port := range rule.Ports {
			if port.Port.IntValue() == 7443 {
				admitted = append(admitted, rule.From)
			}
		}
	}
	assert.Equal(t, [][]networkingv1.NetworkPolicyPeer{{{PodSelector: &policy.Spec.PodSelector}}}, admitted)
	assert.NotSubset(t, podOf(t, objects, "controller").Labels, policy.Spec.PodSelector.MatchLabels)
}

func TestPeersOffClosesThePort(t *testing.T) {
	objects := Render(t, "--set", "networkPolicy.enabled=true,peers.enabled=false")
	require.Contains(t, objects, "NetworkPolicy/jobcache-agent")
	for name, object := range objects {
		assert.NotRegexp(t, "7443|--peer-address", string(object), name)
	}
}
