package blob

import (
	"encoding/binary"
	"encoding/json"
	"hash/crc32"
	"strconv"
	"sync"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/spill"
)

// PackedPrefix begins the name of a blob that is unpacked. No path in a directory begins so.
const PackedPrefix = "/"

// Name returns what a blob is called among those of its entry: by peers, and in the manifest.
func Name(kind content.Kind, blob content.Blob) string {
	if kind == content.Archive || blob.Unpack {
		return PackedPrefix + FileKey(blob)
	}
	return blob.Path
}

// InodeName returns what an unpacked file is called in an Index. Unlike a path, it stays when the file is moved.
func InodeName(inode uint64) string { return strconv.FormatUint(inode, 10) }

// FileKey names the files that are kept for a blob, such as its packed copy. Layers may share a path.
func FileKey(blob content.Blob) string {
	if !blob.Unpack {
		return string(content.KeyOf(blob.Path))
	}
	parts := []string{blob.Path, blob.Version, blob.Digest}
	if blob.Selection != nil {
		selection, _ := json.Marshal(blob.Selection) // Strings and a bool always encode.
		parts = append(parts, string(selection))
	}
	return string(content.KeyOf(parts...))
}

// Index has the pieces of an entry's blobs by name, in a temporary file if they are many. It is safe for concurrent use.
type Index struct {
	mu       sync.Mutex
	finished *spill.Map
	running  map[string]*Blob
	// awaited is for the blobs that were asked for before their downloads began, by the checksums of their names.
	awaited waiters
	sealed  bool
}

func numberOf(name string) int { return int(crc32.ChecksumIEEE([]byte(name))) }

// NewIndex returns an empty Index whose temporary file, if it needs one, is on the filesystem of dir.
func NewIndex(dir string) *Index {
	return &Index{finished: spill.Unnamed(dir).NewMap(), running: map[string]*Blob{}}
}

func pieceKey(name string, index int) string { return strconv.Itoa(index) + " " + name }

// Start adds a blob that is being downloaded. Like Finish, it does nothing on a nil Index.
func (x *Index) Start(name string, running *Blob) {
	if x != nil {
		x.mu.Lock()
		defer x.mu.Unlock()
		x.running[name] = running
		x.awaited.wake(numberOf(name))
	}
}

// Finish adds a whole blob, with the signatures of its download if it had one.
func (x *Index) Finish(name string, hashes Hashes) error {
	if x == nil {
		return nil
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	defer x.awaited.wake(numberOf(name))
	running := x.running[name]
	delete(x.running, name)
	for index := Whole; index < len(hashes.Pieces); index++ {
		var piece Piece
		if running != nil {
			piece, _ = running.Piece(index)
		}
		if index == Whole {
			piece.Length, piece.Hash = hashes.Size, hashes.Sum()
		} else {
			_, piece.Length = PieceRange(hashes.Size, index)
			piece.Hash = hashes.Pieces[index]
		}
		encoded := binary.BigEndian.AppendUint64(piece.Hash[:], uint64(piece.Length))
		if err := x.finished.Put(pieceKey(name, index), append(encoded, piece.Signature...)); err != nil {
			return err
		}
	}
	return nil
}

// Piece is Blob.Piece for the blob of that name, which may be one that has yet to be added.
func (x *Index) Piece(name string, index int) (Piece, <-chan struct{}) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if running := x.running[name]; running != nil {
		return running.Piece(index)
	}
	if encoded, found, _ := x.finished.Get(pieceKey(name, index)); found {
		length, signature := encoded[len(Hash{}):], encoded[len(Hash{})+8:]
		return Piece{Hash: Hash(encoded), Length: int64(binary.BigEndian.Uint64(length)), Signature: signature}, nil
	}
	_, finished, err := x.finished.Get(pieceKey(name, Whole))
	if finished || err != nil || x.sealed {
		return Piece{}, nil
	}
	return Piece{}, x.awaited.channel(numberOf(name))
}

// Hashes returns those of a finished blob of a sealed Index. It reports false on a nil Index too.
func (x *Index) Hashes(name string) (hashes Hashes, found bool) {
	if x == nil {
		return hashes, false
	}
	whole, _ := x.Piece(name, Whole)
	hashes.Size = whole.Length
	for index := range PieceCount(hashes.Size) {
		piece, _ := x.Piece(name, index)
		hashes.Pieces = append(hashes.Pieces, piece.Hash)
	}
	return hashes, hashes.Sum() == whole.Hash
}

// Seal says that no more blobs will be added.
func (x *Index) Seal() {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.sealed = true
	x.awaited.wakeAll()
}

// Close removes the temporary file.
func (x *Index) Close() {
	x.Seal()
	x.mu.Lock()
	defer x.mu.Unlock()
	x.finished.Close()
}
