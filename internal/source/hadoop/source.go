package hadoop

import (
	"cmp"
	"context"
	"errors"
	"io"
	"path"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// The permission bits of others, which decide what is public.
const (
	othersRead    = 0o4
	othersExecute = 0o1
)

type fileSystem struct {
	cluster   *Cluster
	protocol  Protocol
	nameNodes *nameNodes
	stop      context.CancelFunc
}

// NewSource serves the cluster's path over protocol, which it will close.
func NewSource(cluster *Cluster, protocol Protocol) source.Source {
	lifetime, stop := context.WithCancel(context.Background())
	probe := func(ctx context.Context, nameNode string) error {
		// A lone address is used even if it is an observer's, as there is no other to ask.
		if _, err := protocol.Stat(ctx, nameNode, "/"); err != nil || len(cluster.nameNodes) == 1 {
			return err
		}
		observer, err := protocol.IsObserver(ctx, nameNode)
		if observer {
			return Observer(nameNode)
		}
		return err
	}
	return &fileSystem{
		cluster: cluster, protocol: protocol, stop: stop,
		nameNodes: &nameNodes{addresses: cluster.nameNodes, probe: probe, lifetime: lifetime},
	}
}

func (f *fileSystem) Close() error {
	f.stop()
	return f.protocol.Close()
}

func (f *fileSystem) Resolve(ctx context.Context, keep func(path string) bool) (source.Resolution, error) {
	root := f.cluster.path
	status, err := f.stat(ctx, root)
	if err != nil {
		return source.Resolution{}, f.diagnose(ctx, root, err)
	}
	resolved := source.Resolution{Origin: f.cluster.origin(), Directory: status.Mode.IsDir()}
	switch {
	case resolved.Directory:
		resolved.Listing, resolved.Private, err = f.walk(ctx, status, keep)
	case f.cluster.wantsDirectory:
		err = fault.New(fault.InvalidSpec, "%q is a file, but the URI ends in a slash: remove the slash", root)
	default:
		resolved.Version, resolved.Private = status.version(), !status.grantsOthers(othersRead)
		resolved.Blobs = []content.Blob{blobOf("", status)}
		if err = checkSupported(root, status); err == nil {
			err = f.checkClosed(ctx, root, status.Size)
		}
		if err == nil {
			err = f.checkRead(ctx, root, status)
		}
	}
	if err == nil && !resolved.Private {
		resolved.Private, err = f.hiddenByAncestor(ctx, root)
	}
	if err != nil {
		resolved.Listing.Close()
		return source.Resolution{}, err
	}
	resolved.WorldReadable = !resolved.Private
	return resolved, nil
}

// diagnose looks for a more exact cause of a failure to stat name.
func (f *fileSystem) diagnose(ctx context.Context, name string, failure error) error {
	if fault.ReasonOf(failure) == fault.NotFound {
		if _, err := f.stat(ctx, name+copySuffix); err == nil {
			return beingCopiedError(name + copySuffix)
		}
		if advice := source.WildcardAdvice(name); advice != "" {
			return fault.New(fault.NotFound, "%q does not exist on the cluster, and %s", name, advice)
		}
	}
	// A NameNode refuses a path below a file as it does one below a directory that the user may not enter.
	for above, err := name, failure; errors.Is(err, errNoPermission) && above != "/"; {
		above = path.Dir(above)
		var status Status
		if status, err = f.stat(ctx, above); err == nil && status.Mode.IsRegular() {
			return fault.New(fault.NotFound, "%q does not exist on the cluster, as %q is a file: check the URI", name, above)
		}
	}
	return failure
}

func blobOf(path string, file Status) content.Blob {
	return content.Blob{Path: path, Version: file.version(), Size: file.Size, ModTime: file.ModTime / 1000}
}

func checkSupported(path string, file Status) error {
	if !file.Mode.IsRegular() {
		return fault.New(fault.InvalidSpec, "%q is a symbolic link: name its target, or leave it out with exclude", path)
	}
	return file.Unsupported
}

// hiddenByAncestor reports whether a directory above name keeps some users out.
func (f *fileSystem) hiddenByAncestor(ctx context.Context, name string) (bool, error) {
	if strings.HasPrefix(name, "/.reserved/") {
		return true, nil // Such a path does not show the file's real ancestors.
	}
	for name != "/" {
		name = path.Dir(name)
		if path.Base(name) == ".snapshot" {
			continue // It has no permissions of its own.
		}
		if dir, err := f.stat(ctx, name); err != nil || !dir.grantsOthers(othersExecute) {
			return true, err
		}
	}
	return false, nil
}

func (f *fileSystem) stat(ctx context.Context, path string) (status Status, err error) {
	err = f.nameNodes.do(ctx, func(nameNode string) error {
		status, err = f.protocol.Stat(ctx, nameNode, path)
		return err
	})
	return status, err
}

func (f *fileSystem) checkRead(ctx context.Context, path string, file Status) error {
	return f.nameNodes.do(ctx, func(nameNode string) error {
		return f.protocol.CheckRead(ctx, nameNode, path, file)
	})
}

func (f *fileSystem) Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	offset = min(offset, blob.Size)
	if rest := blob.Size - offset; length < 0 || length > rest {
		length = rest
	}
	reader := &pinnedReader{ctx: ctx, from: f, path: path.Join(f.cluster.path, blob.Path), blob: blob, left: length}
	if length == 0 {
		if err := reader.recheck(); err != nil {
			return nil, err
		}
		return io.NopCloser(strings.NewReader("")), nil
	}
	err := f.nameNodes.do(ctx, func(nameNode string) (err error) {
		reader.body, err = f.protocol.Open(ctx, nameNode, reader.path, offset, length, reader.accept)
		return err
	})
	if err != nil {
		return nil, source.GoneIsChanged(err)
	}
	return reader, nil
}

// pinnedReader looks at the file again before it reports the end, as HDFS has no conditional read.
type pinnedReader struct {
	ctx  context.Context
	from *fileSystem
	path string
	blob content.Blob
	body io.ReadCloser
	left int64
	err  error
}

func (r *pinnedReader) accept(now Status) error {
	if now.version() != r.blob.Version {
		return source.Changed("its time, length and file id are %s, not %s", now.version(), r.blob.Version)
	}
	return checkSupported(r.path, now)
}

func (r *pinnedReader) recheck() error {
	now, err := r.from.stat(r.ctx, r.path)
	if err != nil {
		return source.GoneIsChanged(err)
	}
	return r.accept(now)
}

func (r *pinnedReader) Read(p []byte) (n int, err error) {
	if r.err != nil {
		return 0, r.err
	}
	if r.left == 0 {
		r.err = cmp.Or(r.recheck(), io.EOF)
		return 0, r.err
	}
	r.err = r.ctx.Err()
	if r.err != nil {
		return 0, r.err
	}
	n, err = r.body.Read(p[:min(int64(len(p)), r.left)])
	r.left -= int64(n)
	if err != nil && r.left > 0 {
		r.err = r.explain(err)
	}
	return n, r.err
}

// explain tells a failed DataNode from a file whose blocks went because it was replaced.
func (r *pinnedReader) explain(err error) error {
	if changed := r.recheck(); fault.ReasonOf(changed) == fault.SourceChanged {
		return changed
	}
	if r.ctx.Err() != nil {
		return r.ctx.Err()
	}
	if errors.Is(err, io.EOF) {
		return fault.New(fault.SourceUnavailable,
			"the cluster stopped sending %q %d bytes early: check its DataNodes, and the file with hdfs fsck", r.path, r.left)
	}
	return source.TransportFault(err)
}

func (r *pinnedReader) Close() error { return r.body.Close() }
