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
	// Hash is a file's SHA-256. For a folder, it is the SHA-256 of its files' paths and hashes.
	Hash string

	root  string
	only  []string
	files []file
}

type file struct {
	// path is the slash-separated path inside the folder. It is empty for a single file.
	path   string
	size   int64
	sha256 string
}

// Read hashes a file or a folder. It follows symbolic links, because neither HDFS nor S3 can store one. If children are
// given, it includes only those entries of the folder.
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
	l.Hash = l.files[0].sha256
	if l.Folder {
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

// verifyingReader fails before a file's last bytes if the file no longer has its hash, so that an upload never
// completes under the wrong name.
type verifyingReader struct {
	ctx  context.Context
	from io.Reader
	file file
	sum  hash.Hash
	read int64
}

func (c *verifyingReader) Read(p []byte) (int, error) {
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
