// Package staging uploads local files and folders to HDFS or S3, each under a hash of its content.
package staging

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/internal/content"
)

// Local is a file or a folder on this machine, as it was when it was hashed.
type Local struct {
	// Name is its last path element.
	Name   string
	Folder bool
	// Hash is a file's SHA-256, or that of a folder's paths and their files' hashes.
	Hash string

	root  string
	only  []string
	files []file
}

type file struct {
	// path is within the folder, with slashes, and empty for a lone file.
	path   string
	size   int64
	sha256 string
}

// Read hashes a file or a folder. It follows symbolic links, as neither HDFS nor S3 could hold one.
// If children are named, it takes only those of the folder.
func Read(ctx context.Context, name string, children ...string) (*Local, error) {
	root, err := filepath.Abs(name)
	if err != nil {
		return nil, err
	}
	l := &Local{Name: filepath.Base(root), root: root, only: slices.Sorted(slices.Values(children))}
	if err := l.walk("", nil); err != nil {
		return nil, err
	}
	if len(l.files) == 0 {
		return nil, fmt.Errorf("the folder %s has no files; leave it out", name)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range l.files {
		group.Go(func() error { return l.hash(ctx, &l.files[i]) })
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	if l.Hash = l.files[0].sha256; l.Folder {
		sum := sha256.New()
		fmt.Fprint(sum, "folder-v1\x00")
		for _, f := range l.files {
			fmt.Fprintf(sum, "%s\x00%s\x00", f.path, f.sha256)
		}
		l.Hash = hex.EncodeToString(sum.Sum(nil))
	}
	return l, nil
}

func (l *Local) onDisk(within string) string {
	return filepath.Join(l.root, filepath.FromSlash(within))
}

func (l *Local) walk(within string, ancestors []fs.FileInfo) error {
	name := l.onDisk(within)
	info, err := os.Stat(name)
	switch {
	case err != nil:
		return err
	case info.Mode().IsRegular() && len(l.files) == content.MaxFiles:
		return fmt.Errorf("%s has more than %d files; split it", l.root, content.MaxFiles)
	case info.Mode().IsRegular():
		l.files = append(l.files, file{path: within, size: info.Size()})
		return nil
	case !info.IsDir():
		return fmt.Errorf("%s is neither a file nor a folder; move it away", name)
	case slices.ContainsFunc(ancestors, func(ancestor fs.FileInfo) bool { return os.SameFile(ancestor, info) }):
		return fmt.Errorf("%s is a link to a folder above it; remove it, or pack the folder as a tar archive", name)
	}
	l.Folder = true
	children, err := os.ReadDir(name)
	if err != nil {
		return err
	}
	for _, child := range children {
		if _, named := slices.BinarySearch(l.only, child.Name()); within == "" && len(l.only) > 0 && !named {
			continue
		}
		if err := l.walk(path.Join(within, child.Name()), append(ancestors, info)); err != nil {
			return err
		}
	}
	return nil
}

func (l *Local) hash(ctx context.Context, f *file) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	opened, err := os.Open(l.onDisk(f.path))
	if err != nil {
		return err
	}
	defer opened.Close()
	sum := sha256.New()
	f.size, err = io.Copy(sum, opened)
	f.sha256 = hex.EncodeToString(sum.Sum(nil))
	return err
}

var errChanged = errors.New("it changed while it was being submitted; submit again")

// checked holds back a file's last bytes unless all of them have its hash, so that no upload completes under a wrong name.
type checked struct {
	ctx  context.Context
	from io.Reader
	file file
	sum  hash.Hash
	read int64
}

func (c *checked) Read(p []byte) (int, error) {
	left := c.file.size - c.read
	if left == 0 {
		return 0, io.EOF
	}
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := c.from.Read(p[:min(int64(len(p)), left)])
	c.sum.Write(p[:n])
	c.read += int64(n)
	if errors.Is(err, io.EOF) || c.read == c.file.size && hex.EncodeToString(c.sum.Sum(nil)) != c.file.sha256 {
		return 0, errChanged
	}
	return n, err
}
