package fill

import (
	"bufio"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/internal/content"
)

// A layer's list in MetaDir lets the next version link what the layer held. It is membersHeader, then each
// path, parents first, then an empty one. Each of these ends in a NUL.
const membersHeader = "jobcache-members 1"

var errNotReusable = errors.New("the predecessor has no whole list of this layer's members")

func membersPath(metaDir string, layer content.Blob) string {
	return filepath.Join(metaDir, "members-"+blob.FileKey(layer))
}

// listMembers writes the list of the layer that is built in dir, and returns how many members are not directories.
func (t *tree) listMembers(ctx context.Context, layer content.Blob, dir string) (count int64, err error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return 0, err
	}
	defer root.Close()
	file, err := os.OpenFile(membersPath(t.staging.MetaDir(), layer), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return 0, err
	}
	list, size := bufio.NewWriter(file), int64(0)
	add := func(text string) {
		n, _ := list.WriteString(text + "\x00") // Flush reports a failure.
		size += int64(n)
	}
	var visit func(string, fs.DirEntry) error
	visit = func(name string, child fs.DirEntry) error {
		add(name)
		if child.IsDir() {
			return eachChild(ctx, root, name, visit)
		}
		count++
		return nil
	}
	add(membersHeader)
	err = eachChild(ctx, root, ".", visit)
	if err == nil {
		add("")
		err = t.room.grow(content.WholeBlocks(size))
	}
	return count, errors.Join(err, list.Flush(), file.Close())
}

// linkMembers builds a layer in dir out of the predecessor's files. It returns the disk that they take, and the hashes
// that the layer had as published. After any error the layer can still be fetched.
func (t *tree) linkMembers(ctx context.Context, layer content.Blob, dir string) (size int64, hashes blob.Hashes, err error) {
	dataPath, metaDir, ok := t.staging.Predecessor()
	if !ok || layer.Version == "" && layer.Digest == "" || !t.predecessorIsIntact(ctx, dataPath, metaDir) {
		return 0, hashes, errNotReusable
	}
	list, err := os.Open(membersPath(metaDir, layer))
	if err != nil {
		return 0, hashes, err
	}
	defer list.Close()
	names := bufio.NewReader(list)
	if header, _ := names.ReadString(0); header != membersHeader+"\x00" {
		return 0, hashes, errNotReusable
	}
	for record := range manifest.ReadRecords(filepath.Join(metaDir, manifest.RecordsFile)) {
		if record.Unpack && blob.FileKey(record.Blob) == blob.FileKey(layer) {
			hashes = record.Hashes()
		}
	}
	// A copy that came unpacked from peers has no records, and any list that it has is from a try that failed.
	if hashes.Size == 0 {
		return 0, hashes, errNotReusable
	}
	from, err := os.OpenRoot(dataPath)
	if err != nil {
		return 0, hashes, err
	}
	defer from.Close()
	to, err := openEmptyDirectory(dir)
	if err != nil {
		return 0, hashes, err
	}
	defer to.Close()
	size, err = t.linkListed(ctx, names, from, to)
	return size, hashes, err
}

// predecessorIsIntact reads all of the predecessor, once. Linked members are hashed for the new manifest,
// which would otherwise approve of any damage that they have.
func (t *tree) predecessorIsIntact(ctx context.Context, dataPath, metaDir string) bool {
	t.checkPredecessor.Do(func() {
		damaged, err := manifest.Check(ctx, manifest.Tree{Path: dataPath}, metaDir, "")
		t.predecessorIntact = err == nil && len(damaged) == 0
	})
	return t.predecessorIntact
}

func (t *tree) linkListed(ctx context.Context, names *bufio.Reader, from, to *os.Root) (size int64, err error) {
	var dirs []string
	for ctx.Err() == nil {
		name, err := names.ReadString(0)
		if err != nil {
			return 0, errNotReusable
		}
		name = strings.TrimSuffix(name, "\x00")
		if name == "" {
			return size, copyModTimes(from, to, dirs)
		}
		info, err := from.Lstat(name)
		if err != nil {
			return 0, err
		}
		size += content.WholeBlocks(info.Size())
		if info.IsDir() {
			if err := t.room.growInodes(1); err != nil {
				return 0, err
			}
			dirs = append(dirs, name)
			err = makeDirectoryIn(to, name)
		} else {
			err = link(from, to, name)
		}
		if err != nil {
			return 0, err
		}
	}
	return 0, context.Cause(ctx)
}

func copyModTimes(from, to *os.Root, names []string) error {
	for _, name := range names {
		info, err := from.Lstat(name)
		if err != nil {
			return err
		}
		if err := to.Chtimes(name, time.Time{}, info.ModTime()); err != nil {
			return err
		}
	}
	return nil
}
