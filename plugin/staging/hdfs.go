package staging

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"
	"time"

	library "github.com/colinmarc/hdfs/v2"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hdfs"
)

type fileSystem struct {
	*library.Client
	root string
	// mode is the permission of the area and of each upload's own directory. As in Hadoop, it decides whether the
	// upload is public.
	mode fs.FileMode
}

func openHDFS(ctx context.Context, config source.Config, private bool) (store, error) {
	client, err := hdfs.Connect(ctx, config)
	if err != nil {
		return nil, err
	}
	f := &fileSystem{Client: client, root: path.Join("/", config.URI.Path), mode: 0o755}
	if private {
		f.mode = 0o700
	}
	err = f.makeDir(path.Dir(f.root), 0o755)
	if err == nil {
		err = f.makeDir(f.root, f.mode)
	}
	if err != nil {
		_ = client.Close()
		return nil, f.explain(err)
	}
	return f, nil
}

func (f *fileSystem) makeDir(name string, mode fs.FileMode) error {
	if err := f.MkdirAll(name, mode); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func (f *fileSystem) has(_ context.Context, name string, size int64) (bool, error) {
	info, err := f.Stat(path.Join(f.root, name))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil && info.Size() == size, f.explain(err)
}

func (f *fileSystem) put(ctx context.Context, name string, data io.Reader, size int64) error {
	// The temporary file goes next to the item, not inside it, so that one left by a crash is never served.
	hash, _, _ := strings.Cut(name, "/")
	partial, final := path.Join(f.root, hash, "._COPYING_"+rand.Text()), path.Join(f.root, name)
	if err := f.makeDir(path.Dir(partial), f.mode); err != nil {
		return f.explain(err)
	}
	if err := f.makeDir(path.Dir(final), 0o755); err != nil {
		return f.explain(err)
	}
	if err := f.write(ctx, partial, data); err != nil {
		_ = f.Remove(partial)
		return f.explain(err)
	}
	// Keep a copy that another submit has uploaded meanwhile. Replacing it would change its version under that job.
	if has, _ := f.has(ctx, name, size); has {
		return f.Remove(partial)
	}
	return f.explain(f.Rename(partial, final))
}

func (f *fileSystem) write(ctx context.Context, name string, data io.Reader) error {
	writer, err := f.Create(name)
	if err != nil {
		return err
	}
	if _, err := io.Copy(writer, data); err != nil {
		_ = writer.Close()
		return err
	}
	return wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, 2*time.Minute, true, func(context.Context) (bool, error) {
		if err := writer.Close(); !library.IsErrReplicating(err) {
			return true, err
		}
		return false, nil
	})
}

func (f *fileSystem) explain(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; choose a --staging directory that the user %s may write to", err, f.User())
	}
	return err
}
