package controllers_test

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAJobKeepsItsRevision(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	tn.resolved("data", files(tn.serve("a", "one")))
	_, pinned := first.start("one", using("data"), inJob("j"))
	tn.serve("a", "two")
	_, again := second.start("two", using("data"), inJob("j"))
	require.Equal(t, pinned.Revision, again.Revision)
}
