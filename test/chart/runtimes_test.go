package chart

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRuntimesReachTheirPods(t *testing.T) {
	args := func(flags ...string) []string {
		return podOf(t, Render(t, flags...), "controller").Spec.Containers[0].Args
	}
	assert.Subset(t, args("--set", "runtimes.recursiveClasses={a,b},runtimes.agentClass=runc"),
		[]string{"--recursive-runtime-class=a", "--recursive-runtime-class=b", "--non-recursive-default-runtime"})
	objects := Render(t, "--set", "runtimes.agentClass=runc")
	for component, want := range map[string]*string{"agent": new("runc"), "keeper": new("runc"), "controller": nil} {
		assert.Equal(t, want, podOf(t, objects, component).Spec.RuntimeClassName, component)
	}
	assert.NotContains(t, args(), "--non-recursive-default-runtime")
	assert.Equal(t, args(), args("--set", "runtimes=null"), "as with helm upgrade --reuse-values")
}
