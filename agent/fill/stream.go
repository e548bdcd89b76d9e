package fill

import (
	"context"
	"sync"
	"time"

	"github.com/jobcache/jobcache/internal/listing"
)

const (
	// firstByteWait is how long a Streaming pod waits for the first byte of a first try. If the source refuses within
	// that time, the pod does not start, and gets the reason as an event.
	firstByteWait = time.Second
	// keepProgress is how long a try's whole files stay readable after it. That covers a flush, or a back-off.
	keepProgress = 10 * time.Minute
)

// allowReaders lets Streaming pods start once the layout has reserved its room, and read until end is called.
func (a *attempt) allowReaders(l *layout, files *listing.Listing) (end func()) {
	p := l.progress
	p.tenant, p.files = a.user.Tenant, files
	a.replaceProgress(p)
	allow := sync.OnceFunc(func() {
		p.locked(func() { a.staging.SetReadable(!p.ended) })
	})
	l.reserved = func() {
		a.onReceive.Store(&allow)
		if !a.staging.IsRetry() { // Otherwise one slow refusal would start the pods that earlier ones held back.
			time.AfterFunc(firstByteWait, allow)
		}
	}
	return func() {
		allowed := a.onReceive.Swap(nil) != nil
		p.change(func() { p.ended = true })
		if allowed {
			allow() // This uses it up, so that its timer cannot touch a later try.
		}
		a.staging.SetReadable(false)
		filler, key := a.Filler, a.entry.Key
		forget := func() {
			p.outdate()
			filler.progress.CompareAndDelete(key, p)
		}
		if a.staging.Streamed() {
			time.AfterFunc(keepProgress, forget)
		} else {
			forget()
		}
	}
}

// replaceProgress must be called before the files of an earlier try are touched. next may be nil.
func (a *attempt) replaceProgress(next *Progress) {
	if earlier := a.Progress(a.entry.Key); earlier != nil {
		earlier.outdate()
	}
	if next != nil {
		a.progress.Store(a.entry.Key, next)
	}
}

// received notes that bytes have come.
func (a *attempt) received() {
	if allow := a.onReceive.Load(); allow != nil {
		(*allow)()
	}
}

// wantForPeer has a piece downloaded first, because a reader on another node waits for it.
func (a *attempt) wantForPeer(ctx context.Context, name string, index int) {
	if progress := a.Progress(a.entry.Key); progress != nil {
		progress.wantForPeer(ctx, name, index)
	}
}
