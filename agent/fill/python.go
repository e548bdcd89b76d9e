package fill

import (
	"io/fs"
	"os"
	"path"
)

const (
	// packageDir is where a conda environment or a virtual environment has its packages.
	packageDir = "lib/python3*/site-packages"
	// maxTopNames bounds the search for an environment one level down, since a data set may have a million.
	maxTopNames = 16
)

// bytecodeWarning returns a warning if a tree is a Python environment in which most packages have no bytecode.
// Python cannot write that to a read-only volume, so it would compile them at every start.
func bytecodeWarning(dataPath string) string {
	root, err := os.OpenRoot(dataPath)
	if err != nil {
		return ""
	}
	defer root.Close()
	top, err := root.Open(".")
	if err != nil {
		return ""
	}
	defer top.Close()
	names, _ := top.Readdirnames(maxTopNames) // An empty directory gives an error.
	var packages, compiled int
	for _, name := range append([]string{"."}, names...) {
		if env, err := fs.Sub(root.FS(), name); err == nil && packages == 0 {
			packages, compiled = count(env, "*/__init__.py"), count(env, "*/__pycache__/__init__.*.pyc")
		}
	}
	if 2*compiled >= packages {
		return ""
	}
	return "it is a Python environment with no bytecode, so each start compiles what it imports; " +
		"run `python -m compileall --invalidation-mode unchecked-hash` on it before you pack it"
}

func count(env fs.FS, pattern string) int {
	matches, _ := fs.Glob(env, path.Join(packageDir, pattern)) // The patterns are well formed.
	return len(matches)
}
