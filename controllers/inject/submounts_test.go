package inject

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
)

func TestTheChartSaysWhichRuntimesAreRecursive(t *testing.T) {
	chosen := Runtimes{NonRecursiveDefault: true, RecursiveClasses: []string{"sysbox-runc"}}
	for class, want := range map[string][2]bool{
		"": {true, false}, "nvidia": {true, true}, "sysbox-runc": {false, true}, "kata": {false, false},
	} {
		pod := &corev1.Pod{}
		if class != "" {
			pod.Spec.RuntimeClassName = &class
		}
		assert.Equal(t, want, [2]bool{Runtimes{}.recursive(pod), chosen.recursive(pod)}, class)
	}
}
