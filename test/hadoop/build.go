package hadoop

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
)

var (
	//go:embed pom.xml
	pom string
	//go:embed Launcher.java
	launcher string
)

// Build returns the launcher's class path. Unless the user's cache directory has this version of it,
// Maven fetches Hadoop and the launcher is compiled.
func Build() (classPath string, err error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	built := filepath.Join(cache, "jobcache", "hadoop-"+string(content.KeyOf(pom, launcher)))
	jars, err := listedJars(built)
	if err != nil {
		if err := compile(built); err != nil {
			return "", err
		}
		jars, err = listedJars(built)
	}
	return built + ":" + jars, err
}

func compile(built string) error {
	if err := os.MkdirAll(filepath.Dir(built), 0o755); err != nil {
		return err
	}
	staging, err := os.MkdirTemp(filepath.Dir(built), "staging-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(staging)
	for name, text := range map[string]string{"pom.xml": pom, "Launcher.java": launcher} {
		if err := os.WriteFile(filepath.Join(staging, name), []byte(text), 0o644); err != nil {
			return err
		}
	}
	if err := runIn(staging, "mvn", "--batch-mode", "--quiet",
		"org.apache.maven.plugins:maven-dependency-plugin:3.6.1:build-classpath", "-Dmdep.outputFile=jars"); err != nil {
		return err
	}
	jars, err := listedJars(staging)
	if err != nil {
		return err
	}
	if err := runIn(staging, "javac", "-J-XX:TieredStopAtLevel=1", "-proc:none", "-nowarn", "-cp", jars, "Launcher.java"); err != nil {
		return err
	}
	if err := os.Rename(staging, built); !errors.Is(err, os.ErrExist) { // Another process may have been first.
		return err
	}
	return nil
}

// listedJars fails if Maven's list is missing, or its repository has been emptied since.
func listedJars(dir string) (string, error) {
	jars, err := os.ReadFile(filepath.Join(dir, "jars"))
	if err != nil {
		return "", err
	}
	for jar := range strings.SplitSeq(string(jars), ":") {
		if _, err := os.Stat(jar); err != nil {
			return "", err
		}
	}
	return string(jars), nil
}

func runIn(dir, program string, args ...string) error {
	cmd := exec.Command(program, args...)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "MAVEN_OPTS=-XX:TieredStopAtLevel=1 "+os.Getenv("MAVEN_OPTS"))
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", program, err, output)
	}
	return nil
}
