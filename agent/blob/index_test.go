package blob

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A peer chooses the names and the indexes that it asks for.
func TestAskingForWhatNeverComesCostsLittleAndHarmsNoOtherWaiter(t *testing.T) {
	index, running := NewIndex(t.TempDir()), &Blob{}
	defer index.Close()
	index.Start("running", running)
	for i := range 70_000 {
		index.Piece("running", i)
		index.Piece(fmt.Sprint("absent", i), 0)
	}
	assert.Less(t, len(running.changed)+len(index.awaited), 5000)

	_, changed := index.Piece("later", 0)
	require.NotNil(t, changed)
	index.Start("later", &Blob{})
	<-changed
}
