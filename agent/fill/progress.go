package fill

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
)

// ErrTryEnded means that the entry is now in the store, or that its files must wait for another try.
var ErrTryEnded = errors.New("this try at the download has ended")

// File is one of an entry's files, with its position in the listing.
type File struct {
	content.Blob
	Index int
}

type fileState uint8

const (
	missing fileState = iota
	begun
	// whole is the state of a file that is complete and verified.
	whole
)

// Progress lets pods read an entry's files during one try at filling it. It is safe for concurrent use.
type Progress struct {
	tenant, dataPath string
	files            *listing.Listing
	// waiting counts the readers in Open.
	waiting atomic.Int32

	mu sync.Mutex
	// states is by index, and ends after the last file that has begun.
	states []fileState
	// running has the downloads that are under way, by path.
	running map[string]*download.Transfer
	// fetchEarly, if set, begins a file's download before its turn.
	fetchEarly func(File)
	// Once the try has ended, only its whole files can be read. Once it is outdated, none can.
	ended, outdated bool
	// changed is closed at the next change. It is nil while nobody waits.
	changed chan struct{}
}

// Progress returns that of an entry's latest try, or nil.
func (f *Filler) Progress(key content.Key) *Progress {
	value, _ := f.progress.Load(key)
	progress, _ := value.(*Progress)
	return progress
}

// readersWaitElsewhere reports whether a tenant's readers wait for other entries, and none for this one.
func (f *Filler) readersWaitElsewhere(tenant string, key content.Key) (elsewhere bool) {
	for other, value := range f.progress.Range {
		if p := value.(*Progress); p.waiting.Load() > 0 {
			if other == key {
				return false
			}
			elsewhere = elsewhere || p.tenant == tenant
		}
	}
	return elsewhere
}

// Listing returns the entry's files, or nil if the try has ended. The caller closes it.
func (p *Progress) Listing() *listing.Listing {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ended {
		return nil
	}
	return p.files.Share()
}

// Open waits until a range of a file is there and checked, and has it downloaded first. Only that range may be read.
func (p *Progress) Open(ctx context.Context, file File, offset, length int64) (*os.File, error) {
	p.waiting.Add(1)
	defer p.waiting.Add(-1)
	for {
		isWhole, running, changed := p.want(file)
		if isWhole || running != nil && running.Await(ctx, offset, length) {
			return p.open(file)
		}
		if changed == nil {
			return nil, ErrTryEnded
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// IsWhole reports whether all of a file is there and verified. No later try writes to such a file.
func (p *Progress) IsWhole(file File) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return *p.stateLocked(file.Index) == whole
}

func (p *Progress) open(file File) (*os.File, error) {
	opened, err := OpenData(p.dataPath, file.Path)
	p.mu.Lock()
	defer p.mu.Unlock()
	// The path may lead to a file of the next try, or the staging may have been committed or discarded.
	if p.outdated || p.ended && (err != nil || *p.stateLocked(file.Index) != whole) {
		_ = opened.Close()
		return nil, ErrTryEnded
	}
	return opened, err
}

// OpenData opens one of an entry's files. path is empty if the entry is a single file.
func OpenData(dataPath, path string) (*os.File, error) {
	if path == "" {
		return os.Open(dataPath)
	}
	return os.OpenInRoot(dataPath, path)
}

// want begins a file's download if that is still to come. changed is nil if the try has ended.
func (p *Progress) want(file File) (isWhole bool, running *download.Transfer, changed <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	state := p.stateLocked(file.Index)
	if p.ended {
		return *state == whole, nil, nil
	}
	if *state == missing && p.fetchEarly != nil {
		*state = begun
		p.fetchEarly(file)
	}
	if p.changed == nil {
		p.changed = make(chan struct{})
	}
	return *state == whole, p.running[file.Path], p.changed
}

// wantForPeer has a piece downloaded first until ctx ends, because a reader on another node waits for it.
func (p *Progress) wantForPeer(ctx context.Context, path string, piece int) {
	var running *download.Transfer
	p.locked(func() { running = p.running[path] })
	if running == nil {
		running = p.begin(ctx, path)
	}
	if running != nil && piece != blob.Whole {
		context.AfterFunc(ctx, running.Want(piece))
	}
}

// begin returns the download of the file at a path, or nil if there will be none.
func (p *Progress) begin(ctx context.Context, path string) *download.Transfer {
	files := p.Listing()
	if files == nil {
		return nil
	}
	defer files.Close()
	file := File{Index: -1}
	for pinned, err := range withoutLayers(files.Blobs()) {
		if file = (File{pinned, file.Index + 1}); err != nil || ctx.Err() != nil || pinned.Path >= path {
			break
		}
	}
	for file.Index >= 0 && file.Path == path && ctx.Err() == nil {
		isWhole, running, changed := p.want(file)
		if isWhole || running != nil || changed == nil {
			return running
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return nil
}

func (p *Progress) stateLocked(index int) *fileState {
	p.states = append(p.states, make([]fileState, max(index+1-len(p.states), 0))...)
	return &p.states[index]
}

func (p *Progress) locked(do func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	do()
}

// change runs a function under the mutex, and wakes those who wait.
func (p *Progress) change(do func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	do()
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}

// claim reports whether the caller is to download a file, since that is neither whole nor begun.
func (p *Progress) claim(index int) (claimed bool) {
	p.locked(func() {
		if state := p.stateLocked(index); *state == missing {
			*state, claimed = begun, true
		}
	})
	return claimed
}

func (p *Progress) outdate() { p.locked(func() { p.outdated = true }) }

func (p *Progress) setWhole(index int) { p.change(func() { *p.stateLocked(index) = whole }) }

// track lets readers find a download until untrack is called.
func (p *Progress) track(running *download.Transfer) (untrack func()) {
	p.change(func() {
		if p.running == nil {
			p.running = map[string]*download.Transfer{}
		}
		p.running[running.Name] = running
	})
	return func() { p.locked(func() { delete(p.running, running.Name) }) }
}
