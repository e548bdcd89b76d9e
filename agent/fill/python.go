package fill

import (
	"io/fs"
	"os"
	"path"
)

// packageDirs are where a conda environment or a virtual environment has its packages, at the top or one level down.
var packageDirs = []string{"lib/python3*/site-packages", "*/lib/python3*/site-packages"}

// bytecodeWarning returns a warning if a tree is a Python environment in which most packages have no bytecode.
// Python cannot write that to a read-only volume, so it would compile them at every start.
func bytecodeWarning(dataPath string) string {
	root, err := os.OpenRoot(dataPath)
	if err != nil {
		return ""
	}
	defer root.Close()
	glob := func(elements ...string) []string {
		matches, _ := fs.Glob(root.FS(), path.Join(elements...)) // The patterns are well formed.
		return matches
	}
	var packages, compiled int
	for _, dir := range packageDirs {
		if packages == 0 {
			packages, compiled = len(glob(dir, "*/__init__.py")), len(glob(dir, "*/__pycache__/__init__.*.pyc"))
		}
	}
	if 2*compiled >= packages {
		return ""
	}
	return "it is a Python environment with no bytecode, so each start compiles what it imports; " +
		"run `python -m compileall --invalidation-mode unchecked-hash` on it before you pack it"
}
