package manifest

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/jobcache/jobcache/agent/blob"
)

// Tree is an entry's data on a disk.
type Tree struct {
	// Path is that of the file or the directory.
	Path string
	// Open opens a file to be hashed. If it is nil, files are read in the ordinary way.
	Open func(dir *os.Root, name string) (io.ReadCloser, error)
}

// walker visits a tree's members in the manifest's order. A file that cannot be read is visited with the error.
type walker struct {
	Tree
	recorded *blob.Index
	visit    func(Member, error) error
	// linked has the first path of each file that was read and has several.
	linked map[uint64]Path
}

// walk reads no file that recorded has. That may be nil.
func (t Tree) walk(ctx context.Context, recorded *blob.Index, visit func(Member, error) error) error {
	parent, err := os.OpenRoot(filepath.Dir(t.Path))
	if err != nil {
		return err
	}
	defer parent.Close()
	w := walker{Tree: t, recorded: recorded, visit: visit, linked: map[uint64]Path{}}
	return w.member(ctx, parent, filepath.Base(t.Path), "")
}

// member names each file relative to its directory, since a whole path may be too long for the kernel.
func (w walker) member(ctx context.Context, dir *os.Root, name string, relative Path) error {
	info, err := dir.Lstat(name)
	if err := cmp.Or(err, context.Cause(ctx)); err != nil {
		return err
	}
	if info.IsDir() {
		return w.directory(ctx, dir, name, relative)
	}
	if info.Mode()&fs.ModeSymlink != 0 {
		target, err := dir.Readlink(name)
		return w.visit(Member{Type: Symlink, Path: relative, Target: Path(target)}, err)
	}
	member := Member{Type: Regular, Path: relative}
	hashes, found := w.recorded.Hashes(string(relative))
	if !found {
		stat := info.Sys().(*syscall.Stat_t)
		if first, seen := w.linked[stat.Ino]; seen {
			return w.visit(Member{Type: HardLink, Path: relative, Target: first}, nil)
		} else if stat.Nlink > 1 && w.recorded != nil {
			w.linked[stat.Ino] = relative
		}
		member.ModTime = new(info.ModTime().Unix())
		hashes, err = w.Hash(ctx, dir, name)
	}
	member.Size, member.Pieces = hashes.Size, hashes.Pieces
	return w.visit(member, err)
}

func (w walker) directory(ctx context.Context, parent *os.Root, name string, relative Path) error {
	if err := w.visit(Member{Type: Directory, Path: relative}, nil); err != nil {
		return err
	}
	dir, err := parent.OpenRoot(name)
	if err != nil {
		return err
	}
	defer dir.Close()
	file, err := dir.Open(".")
	if err != nil {
		return err
	}
	children, err := file.Readdirnames(-1)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	slices.Sort(children)
	for _, child := range children {
		if err := w.member(ctx, dir, child, Path(path.Join(string(relative), child))); err != nil {
			return err
		}
	}
	return nil
}

// Hash reads one file. After an error it returns the hashes of what it has read.
func (t Tree) Hash(ctx context.Context, dir *os.Root, name string) (blob.Hashes, error) {
	var file io.ReadCloser
	var err error
	if t.Open != nil {
		file, err = t.Open(dir, name)
	} else {
		file, err = dir.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0) // The flag saves os four system calls.
	}
	if err != nil {
		return blob.Hashes{}, err
	}
	defer file.Close()
	return blob.HashAll(ctx, file)
}
