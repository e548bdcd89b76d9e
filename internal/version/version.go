// Package version says which build of jobcache this is.
package version

import (
	"runtime/debug"
	"strings"
)

// stamped is set by the linker, in `make dist`.
var stamped string

// String returns the version. If none was stamped, that is the one that `go install` records, or "dev".
func String() string {
	if stamped != "" {
		return stamped
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return strings.TrimPrefix(info.Main.Version, "v")
	}
	return "dev"
}
