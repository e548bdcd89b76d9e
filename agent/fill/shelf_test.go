package fill

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
)

func TestAShelfOfManyBlobsTakesLittleMemory(t *testing.T) {
	s := newStage(t)
	shelf, err := NewShelf(content.Directory, s.DataPath(), t.TempDir())
	require.NoError(t, err)
	defer shelf.Close()
	resultOf := func(i int) download.Result {
		pieces := make(download.Pieces, 1)
		if i%50_000 == 0 {
			pieces = make(download.Pieces, maxSpilledPieces+1)
		}
		copy(pieces[0][:], fmt.Sprint(i))
		return download.Result{Size: int64(i), Pieces: pieces}
	}
	const count = 200_000
	for i := range count {
		shelf.put(content.Blob{Path: fmt.Sprint(i)}, Copy{result: resultOf(i)})
	}
	assert.Less(t, shelf.Memory(), 3<<20)
	for i := 0; i < count; i += 100 {
		found, _ := shelf.Find(fmt.Sprint(i))
		require.NotNil(t, found)
		require.Equal(t, resultOf(i), found.result)
	}
	found, arrives := shelf.Find("later")
	assert.Nil(t, found)
	assert.NotNil(t, arrives)
}
