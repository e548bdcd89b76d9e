package store

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// Under SELinux, containers may not read the label that a new directory in /var/lib gets. kubelet does not relabel a
// read-only volume, and must not, since one pod's label would lock the others out. So the store labels its own files.

const (
	labelAttribute = "security.selinux"
	// sharedLabel has no categories, so every container may read it, whichever ones it has itself.
	sharedLabel = "system_u:object_r:container_file_t:s0"
	// entryDepth is how far an entry's directory is below the store's.
	entryDepth = 2
)

// LabelForPods returns the SELinux label that cached files need on this node, or "" if they need none.
//
// The type of this container's own files shows which policy the node has. Those of Bottlerocket and Talos have other
// types, and let containers read /var as it is.
func LabelForPods() string {
	if strings.Contains(labelOf("/"), ":container_") {
		return sharedLabel
	}
	return ""
}

func labelOf(path string) string {
	label := make([]byte, unix.PathMax)
	n, err := unix.Lgetxattr(path, labelAttribute, label)
	if err != nil {
		return ""
	}
	return strings.TrimSuffix(string(label[:n]), "\x00")
}

// relabel gives a label to path and all that is below it. New files then inherit the label.
// Down to depth, a directory is labelled after its contents, so a later call skips what an interrupted one has finished.
func relabel(ctx context.Context, path, label string, depth int) error {
	if labelOf(path) == label {
		return nil
	}
	var refused error
	_, err := walk(ctx, path, func(parent int, relative string, _ *unix.Stat_t) bool {
		switch {
		case relative == "" || refused != nil:
		case depth > 0:
			refused = relabel(ctx, path+relative, label, depth-1)
			return false
		default:
			refused = setLabel(fmt.Sprintf("/proc/self/fd/%d/%s", parent, filepath.Base(relative)), label)
		}
		return refused == nil
	})
	if err := cmp.Or(refused, err); err != nil {
		return err
	}
	return setLabel(path, label)
}

func setLabel(path, label string) error {
	return os.NewSyscallError("lsetxattr", unix.Lsetxattr(path, labelAttribute, []byte(label), 0))
}
