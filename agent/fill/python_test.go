package fill

import (
	"os"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyAnEnvironmentWithNoBytecodeGetsAWarning(t *testing.T) {
	const packages = "lib/python3.12/site-packages/"
	for name, c := range map[string]struct {
		files []string
		warns bool
	}{
		"no environment":       {[]string{"src/app/__init__.py"}, false},
		"no bytecode":          {[]string{packages + "numpy/__init__.py"}, true},
		"in a top directory":   {[]string{"venv/" + packages + "numpy/__init__.py"}, true},
		"compiled":             {[]string{packages + "numpy/__init__.py", packages + "numpy/__pycache__/__init__.cpython-312.pyc"}, false},
		"only pip is compiled": {[]string{packages + "a/__init__.py", packages + "b/__init__.py", packages + "pip/__init__.py", packages + "pip/__pycache__/__init__.cpython-312.pyc"}, true},
	} {
		dir, files := t.TempDir(), fstest.MapFS{}
		for _, file := range c.files {
			files[file] = &fstest.MapFile{}
		}
		require.NoError(t, os.CopyFS(dir, files))
		assert.Equal(t, c.warns, bytecodeWarning(dir) != "", name)
	}
}
