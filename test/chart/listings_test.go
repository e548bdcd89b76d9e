package chart

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheControllersEmptyDirIsBoundedAndAllowsAScaleDown(t *testing.T) {
	pod := podOf(t, Render(t), "controller")
	var names []string
	for _, volume := range pod.Spec.Volumes {
		if volume.EmptyDir != nil {
			require.NotNil(t, volume.EmptyDir.SizeLimit)
			names = append(names, volume.Name)
		}
	}
	assert.Equal(t, []string{pod.Annotations["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"]}, names)
}
