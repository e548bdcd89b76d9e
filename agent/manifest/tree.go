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
	"github.com/jobcache/jobcache/internal/spill"
)

// Tree is an entry's data on a disk.
type Tree struct {
	// Path is that of the file or the directory.
	Path string
	// Open opens a file to be hashed. If it is nil, files are read in the ordinary way.
	Open func(dir *os.Root, name string) (io.ReadSeekCloser, error)
	// Unpacked has the hashes of files that were just written, each under its blob.InodeName. It may be nil.
	Unpacked *blob.Index
}

// found is a member as a walk finds it: with its type, its path, and a symbolic link's text.
type found struct {
	Member
	info fs.FileInfo
	// dir holds it. A whole path may be too long for the kernel, so each file is named relative to its directory.
	dir *os.Root
}

// walk visits the tree's members in the manifest's order.
func (t Tree) walk(ctx context.Context, visit func(found) error) error {
	parent, err := os.OpenRoot(filepath.Dir(t.Path))
	if err != nil {
		return err
	}
	defer parent.Close()
	return walkMember(ctx, parent, filepath.Base(t.Path), "", visit)
}

func walkMember(ctx context.Context, parent *os.Root, name string, relative Path, visit func(found) error) error {
	info, err := parent.Lstat(name)
	if err := cmp.Or(err, context.Cause(ctx)); err != nil {
		return err
	}
	member := found{Member: Member{Type: Regular, Path: relative}, info: info, dir: parent}
	if info.Mode()&fs.ModeSymlink != 0 {
		target, err := parent.Readlink(name)
		if err != nil {
			return err
		}
		member.Type, member.Target = Symlink, Path(target)
	}
	if !info.IsDir() {
		return visit(member)
	}
	member.Type = Directory
	if err := visit(member); err != nil {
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
		if err := walkMember(ctx, dir, child, Path(path.Join(string(relative), child)), visit); err != nil {
			return err
		}
	}
	return nil
}

// describe returns a member's line in the manifest. It reads a file only if its hashes are not known.
// linked has the first path of each file that was read and has several, by inode.
func (t Tree) describe(ctx context.Context, f found, recorded *blob.Index, linked *spill.Map) (Member, error) {
	if f.Type != Regular {
		return f.Member, nil
	}
	if hashes, ok := recorded.Hashes(string(f.Path)); ok {
		return Member{Type: Regular, Path: f.Path, Size: hashes.Size, Pieces: hashes.Pieces}, nil
	}
	stat := f.info.Sys().(*syscall.Stat_t)
	inode := blob.InodeName(stat.Ino)
	if stat.Nlink > 1 {
		if first, seen, err := linked.Get(inode); seen || err != nil {
			return Member{Type: HardLink, Path: f.Path, Target: Path(first)}, err
		}
		if err := linked.Put(inode, []byte(f.Path)); err != nil {
			return Member{}, err
		}
	}
	var err error
	hashes, known := t.Unpacked.Hashes(inode)
	if !known || hashes.Size != f.info.Size() {
		hashes, err = t.Hash(ctx, f.dir, f.info.Name())
	}
	f.Size, f.Pieces, f.ModTime = hashes.Size, hashes.Pieces, new(f.info.ModTime().Unix())
	return f.Member, err
}

// Hash reads one file. After an error it returns the hashes of what it has read.
func (t Tree) Hash(ctx context.Context, dir *os.Root, name string) (blob.Hashes, error) {
	var file io.ReadSeekCloser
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
