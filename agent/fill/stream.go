package fill

import (
	"context"
	"sync"
	"time"

	"github.com/jobcache/jobcache/internal/listing"
)

// firstByteWait is how long a Streaming pod waits for the download's first byte. A source that refuses at once
// so holds the pod back with a reason, and does not fail its reads.
const firstByteWait = time.Second

// allowReaders lets Streaming pods start once the layout has reserved its room, and read until end is called.
func (a *attempt) allowReaders(l *layout, files *listing.Listing) (end func()) {
	p := l.progress
	p.tenant, p.files = a.user.Tenant, files
	a.progress.Store(a.entry.Key, p)
	allow := sync.OnceFunc(func() {
		p.locked(func() { a.staging.SetReadable(!p.ended) })
	})
	l.reserved = func() {
		a.onReceive.Store(&allow)
		time.AfterFunc(firstByteWait, allow)
	}
	return func() {
		allowed := a.onReceive.Swap(nil) != nil
		p.change(func() { p.ended = true })
		if allowed {
			allow() // This uses it up, so that its timer cannot touch a later try.
		}
		a.staging.SetReadable(false)
		a.progress.CompareAndDelete(a.entry.Key, p)
	}
}

// received notes that bytes have come.
func (a *attempt) received() {
	if allow := a.onReceive.Load(); allow != nil {
		(*allow)()
	}
}

// wantForPeer is the offer's want.
func (a *attempt) wantForPeer(ctx context.Context, name string, index int) {
	if progress := a.Progress(a.entry.Key); progress != nil {
		progress.wantForPeer(ctx, name, index)
	}
}
