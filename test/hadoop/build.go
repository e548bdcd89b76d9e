package hadoop

import (
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/test/need"
)

var (
	//go:embed pom.xml
	pom string
	//go:embed Launcher.java
	launcher string
)

// classPath compiles the launcher, unless the user's cache directory has this version of it.
func classPath(t testing.TB) string {
	t.Helper()
	cache, err := os.UserCacheDir()
	require.NoError(t, err)
	root := filepath.Join(cache, "jobcache-hadoop")
	built := filepath.Join(root, string(content.KeyOf(pom, launcher)))
	if jars, ok := cachedJars(built); ok {
		return built + ":" + jars
	}

	mvn, javac := need.Program(t, "mvn"), need.Program(t, "javac")
	require.NoError(t, os.MkdirAll(root, 0o755))
	staging, err := os.MkdirTemp(root, "staging-")
	require.NoError(t, err)
	defer os.RemoveAll(staging)
	require.NoError(t, os.WriteFile(filepath.Join(staging, "pom.xml"), []byte(pom), 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(staging, "Launcher.java"), []byte(launcher), 0o644))
	require.NoError(t, runIn(staging, mvn, "--batch-mode", "--quiet",
		"org.apache.maven.plugins:maven-dependency-plugin:3.6.1:build-classpath", "-Dmdep.outputFile=jars"))
	jars, ok := cachedJars(staging)
	require.True(t, ok, "Maven wrote no class path")
	require.NoError(t, runIn(staging, javac, "-proc:none", "-nowarn", "-cp", jars, "Launcher.java"))

	if err := os.Rename(staging, built); err != nil {
		require.DirExists(t, built, "%v", err) // Another test process may have been first.
	}
	return built + ":" + jars
}

// cachedJars is false if the list is missing, or Maven's repository has been emptied since.
func cachedJars(dir string) (string, bool) {
	jars, err := os.ReadFile(filepath.Join(dir, "jars"))
	if err != nil {
		return "", false
	}
	for jar := range strings.SplitSeq(string(jars), ":") {
		if _, err := os.Stat(jar); err != nil {
			return "", false
		}
	}
	return string(jars), true
}

func runIn(dir, program string, args ...string) error {
	cmd := exec.Command(program, args...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", program, err, output)
	}
	return nil
}
