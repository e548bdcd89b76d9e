package peer

import (
	"bytes"
	"cmp"
	"context"
	"crypto/ed25519"
	"net/http"
	"slices"
	"strconv"

	"github.com/jobcache/jobcache/internal/content"
)

// maxPagesAsked bounds one request for pathHasPages.
const maxPagesAsked = 64

// PageSource has the on-demand pages of a node.
type PageSource interface {
	// HasPage reports whether the node has a page, or is getting it. Of two nodes that both lack it, the one that
	// is first gets it for the other.
	HasPage(ctx context.Context, key content.Key, number int64, first bool) bool
	// Page waits for a page that is on its way, and returns a function that reads it. That returns nil if it is not there.
	Page(ctx context.Context, key content.Key, number int64) (read func() []byte)
}

func (u *upload) hasPages() error {
	count, err := strconv.Atoi(u.name) // Pages have no name, so that parameter carries their number.
	if err != nil || count > maxPagesAsked || u.node.Pages == nil {
		return errGone
	}
	u.node.heardFrom(u.client)
	theirs, _ := u.callerKey.(ed25519.PublicKey)
	first := bytes.Compare(u.node.key.Public().(ed25519.PublicKey), theirs) < 0
	var answer []byte
	for i := range count {
		if answer = append(answer, '0'); u.node.Pages.HasPage(u.ctx, u.client.Key, int64(u.index+i), first) {
			answer[i] = '1'
		}
	}
	u.w.Header().Set(headerPages, string(answer))
	return nil
}

func (u *upload) page() error {
	if u.node.Pages == nil {
		return errGone
	}
	read, buffers := u.node.Pages.Page(u.ctx, u.client.Key, int64(u.index)), u.connection.receiver.buffers
	if err := buffers.Take(u.ctx, nil); err != nil {
		return err
	}
	defer buffers.Release(1)
	data := read()
	if data == nil {
		return errGone
	}
	u.begun = true
	u.w.WriteHeader(http.StatusOK)
	var err error
	for part := range slices.Chunk(data, sendBufferSize) {
		err = cmp.Or(err, u.write(part))
	}
	return err
}
