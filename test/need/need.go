// Package need states a test's prerequisites. One that is missing skips the test, or fails it when CI is set.
package need

import (
	"fmt"
	"os"
	"os/exec"
	"testing"
)

// Root requires that the test runs as root.
func Root(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "root")
	}
}

// Program requires a program on PATH, and returns its path.
func Program(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Missing(t, name+" on PATH")
	}
	return path
}

// Linux requires a kernel of at least this version.
func Linux(t testing.TB, major, minor int) {
	t.Helper()
	var hasMajor, hasMinor int
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease") // without it, the version is 0.0
	_, _ = fmt.Sscanf(string(release), "%d.%d", &hasMajor, &hasMinor)
	if hasMajor < major || hasMajor == major && hasMinor < minor {
		Missing(t, fmt.Sprintf("Linux %d.%d or later", major, minor))
	}
}

// Missing ends a test that lacks what it needs.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf("this test needs %s", what)
	}
	t.Skipf("this test needs %s", what)
}
