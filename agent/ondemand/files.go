package ondemand

import (
	"cmp"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/fusemount"
	"github.com/jobcache/jobcache/internal/content"
)

const (
	// forever is how long the kernel may cache names and attributes. Nothing in a view ever changes.
	forever = 100 * 365 * 24 * time.Hour
	// blockSize is the read size that stat suggests. stdio never reads less, so it is far smaller than a page.
	blockSize = 4 << 10
	// Any user can read and run what is cached, as with eager items.
	fileMode, directoryMode = unix.S_IFREG | content.FileMode, unix.S_IFDIR | content.DirectoryMode
)

// files is a view as a FUSE filesystem. It keeps no file handles or lookup counts, so another process can take over.
type files struct {
	fuse.RawFileSystem
	*view
}

func (f files) node(id uint64) (*tree, *node, fuse.Status) {
	t, err := f.loadTree()
	if err != nil {
		return nil, nil, f.failed(err)
	}
	if id == 0 || id > uint64(t.count()) {
		return nil, nil, fuse.Status(unix.ESTALE)
	}
	n, err := t.node(int64(id - 1))
	if err != nil {
		return nil, nil, f.failed(err)
	}
	return t, n, fuse.OK
}

func (f files) failed(err error) fuse.Status {
	f.report(nil, err)
	return fuse.EIO
}

func (f files) attributes(n *node, id uint64) fuse.Attr {
	attr := fuse.Attr{Ino: id, Mode: directoryMode, Nlink: 2 + uint32(n.subdirectories), Size: blockSize, Blksize: blockSize}
	modified := f.Mounted
	if n.blob != nil {
		attr.Mode, attr.Nlink, attr.Size = fileMode, 1, uint64(n.blob.Size)
		modified = cmp.Or(n.blob.ModTime, modified)
	}
	// With fewer blocks than bytes, cp and tar would take the file for a sparse one.
	attr.Blocks = (attr.Size + 511) / 512
	attr.Atime, attr.Mtime, attr.Ctime = uint64(modified), uint64(modified), uint64(modified)
	return attr
}

func (f files) describe(n *node, out *fuse.EntryOut) {
	out.NodeId = uint64(n.index) + 1
	out.Attr = f.attributes(n, out.NodeId)
	out.SetEntryTimeout(forever)
	out.SetAttrTimeout(forever)
}

func (f files) Lookup(_ <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	t, dir, status := f.node(in.NodeId)
	if !status.Ok() {
		return status
	}
	switch child, err := t.child(dir, name); {
	case err != nil:
		return f.failed(err)
	case child != nil:
		f.describe(child, out)
	default:
		out.SetEntryTimeout(forever) // An entry with no node id makes the kernel cache that the name is absent.
	}
	return fuse.OK
}

func (f files) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	_, n, status := f.node(in.NodeId)
	if status.Ok() {
		out.Attr = f.attributes(n, in.NodeId)
		out.SetTimeout(forever)
	}
	return status
}

// Open is reached only if the mount has no passthrough, and returns ENOSYS.
// The kernel then opens files without asking, and keeps their cached pages between opens.
func (files) Open(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status { return fuse.ENOSYS }

func (files) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }

func (f files) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	t, dir, status := f.node(in.NodeId)
	if !status.Ok() {
		return status
	}
	dots := []fuse.DirEntry{
		{Name: ".", Mode: directoryMode, Ino: in.NodeId},
		{Name: "..", Mode: directoryMode, Ino: uint64(dir.parent) + 1},
	}
	for at := in.Offset; at < uint64(len(dots))+uint64(dir.children); at++ {
		if at < uint64(len(dots)) {
			if out.AddDirLookupEntry(dots[at]) == nil {
				break
			}
			continue
		}
		n, err := t.childAt(dir, int64(at)-int64(len(dots)))
		if err != nil {
			return f.failed(err)
		}
		var child fuse.EntryOut
		f.describe(n, &child)
		slot := out.AddDirLookupEntry(fuse.DirEntry{Name: n.name, Mode: child.Mode, Ino: child.NodeId})
		if slot == nil {
			break
		}
		*slot = child
	}
	return fuse.OK
}

func (f files) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	t, _, status := f.node(fuse.FUSE_ROOT_ID)
	if status.Ok() {
		*out = fuse.StatfsOut{
			Blocks: uint64(t.bytes+blockSize-1) / blockSize, Files: uint64(t.count()),
			Bsize: blockSize, Frsize: blockSize, NameLen: unix.NAME_MAX,
		}
	}
	return status
}

func (f files) ReadFile(id uint64, offset int64, buf []byte, reply *fusemount.Reply) ([]byte, fuse.Status) {
	_, file, status := f.node(id)
	switch {
	case !status.Ok():
		return nil, status
	case file.blob == nil:
		return nil, fuse.EISDIR
	case offset >= file.blob.Size || len(buf) == 0:
		return nil, fuse.OK
	}
	buf = buf[:min(int64(len(buf)), file.blob.Size-offset)]
	read := f.read
	if f.Streaming {
		read = f.readArrived
	}
	if err := read(file, offset, buf, reply); err != nil {
		f.report(file, err)
		return nil, fuse.EIO
	}
	return buf, fuse.OK
}

func (f files) OnUnmount() {
	f.stop()
	if f.reader != nil {
		go f.reader.Origin.Close()
	}
	go f.closeTree()
	go f.forget(f.view) // A Mount that fails calls this under the service's mutex.
}
