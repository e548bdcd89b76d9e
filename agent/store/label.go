package store

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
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

// relabel gives a label to a directory and all that is in it. New files then inherit the label.
// The directory itself comes last, so if it has the label there is nothing to do.
func relabel(ctx context.Context, directory, label string) error {
	if labelOf(directory) == label {
		return nil
	}
	var refused error
	set := func(path, shownAs string) {
		if err := unix.Lsetxattr(path, labelAttribute, []byte(label), 0); err != nil {
			refused = &fs.PathError{Op: "label", Path: shownAs, Err: err}
		}
	}
	_, err := walk(ctx, directory, func(parent int, relative string, _ *unix.Stat_t) bool {
		if relative != "" && refused == nil {
			set(fmt.Sprintf("/proc/self/fd/%d/%s", parent, filepath.Base(relative)), relative)
		}
		return refused == nil
	})
	if err := cmp.Or(refused, err); err != nil {
		return err
	}
	set(directory, directory)
	return refused
}
