package chart

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRuntimesReachTheController(t *testing.T) {
	args := func(flags ...string) []string {
		return podOf(t, Render(t, flags...), "controller").Spec.Containers[0].Args
	}
	assert.Subset(t, args("--set", "runtimes.recursiveClasses={a,b},runtimes.nonRecursiveDefault=true"),
		[]string{"--recursive-runtime-class=a", "--recursive-runtime-class=b", "--non-recursive-default-runtime"})
	assert.NotContains(t, args(), "--non-recursive-default-runtime")
	assert.Equal(t, args(), args("--set", "runtimes=null"), "as with helm upgrade --reuse-values")
}
