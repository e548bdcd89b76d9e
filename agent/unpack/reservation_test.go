package unpack

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestInodesAreAskedForBeforeTheyAreUsed(t *testing.T) {
	var list []member
	for i := range 100 {
		list = append(list, regular(fmt.Sprint("file", i), ""), symlink(fmt.Sprint("link", i), "x"), directory(fmt.Sprint("dir", i)))
	}
	for name, archive := range map[string][]byte{"tar": tarOf(t, list...), "zip": zipWith(t, stored, list...)} {
		var granted meter
		unpacked(t, archive, Options{GrowInodes: granted.grow})
		assert.GreaterOrEqual(t, granted.bytes, int64(len(list)), name)
		assert.LessOrEqual(t, granted.bytes, int64(len(list)*17/16), name)

		dir, full, left := t.TempDir(), errors.New("no inodes"), int64(200)
		err := Into(t.Context(), dir, inputOf(archive), Options{GrowInodes: func(count int64) error {
			if left -= count; left < 0 {
				return full
			}
			return nil
		}})
		require.ErrorIs(t, err, full, name)
		made, err := os.ReadDir(dir)
		require.NoError(t, err)
		assert.LessOrEqual(t, len(made), 200, name)
	}
}

func TestNamesOfEmptyFilesTakeRoom(t *testing.T) {
	const count, length = 5000, 250
	var list []member
	for i := range count {
		list = append(list, regular(fmt.Sprintf("%s%04d", strings.Repeat("x", length-4), i), ""))
	}
	for name, archive := range map[string][]byte{"tar": tarOf(t, list...), "zip": zipWith(t, stored, list...)} {
		var granted meter
		unpacked(t, archive, Options{Grow: granted.grow})
		assert.Greater(t, granted.bytes, int64(count*length), name)
	}
}
