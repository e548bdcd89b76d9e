package peer

import (
	"context"
	"crypto"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/peercert"
)

// upload is the response to one request.
type upload struct {
	node       *Node
	connection *connection
	client     peercert.Client
	callerKey  crypto.PublicKey
	ctx        context.Context
	w          http.ResponseWriter
	// offer is set while the entry is being filled. Otherwise files says where it is.
	offer *Offer
	files store.Files

	name  string
	index int
	// urgent is set if a pod on the other node waits to read the piece.
	urgent bool
	// begun is true once the response's status has been sent.
	begun bool
}

func (u *upload) run(query url.Values, call func(*upload) error) {
	var err error
	u.name, u.urgent = query.Get("name"), query.Has(queryUrgent)
	u.index, err = strconv.Atoi(query.Get("piece"))
	if u.offer != nil && !query.Has(queryBackground) {
		u.offer.lastAwaited.Store(new(time.Now()))
	}
	var stored bool
	u.files, stored = u.node.store.Files(u.client.Key)
	if u.files.ManifestDigest != "" && u.files.ManifestDigest == query.Get("manifest") {
		u.offer = nil
	}
	if err == nil && u.offer == nil && !stored {
		err = errGone
	}
	if err == nil {
		err = call(u)
	}
	switch {
	case err == nil:
	case !u.begun:
		u.w.WriteHeader(http.StatusGone)
	case errors.Is(err, errRetry):
		u.w.Header().Set(http.TrailerPrefix+trailerFailure, failureRetry)
	default:
		u.w.Header().Set(http.TrailerPrefix+trailerFailure, "failed")
	}
}

// piece sends one piece. If the entry is already stored it sends no hash, since the caller has the manifest.
func (u *upload) piece() error {
	if u.offer != nil {
		return u.arrivingPiece()
	}
	if u.index == blob.Whole {
		return nil
	}
	file, err := u.openBlob()
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() || u.index < 0 || u.index >= blob.PieceCount(info.Size()) {
		return errGone
	}
	offset, length := blob.PieceRange(info.Size(), u.index)
	return u.send(io.NewSectionReader(file, offset, length))
}

// arrivingPiece sends a piece's bytes as they come, and then the hash that it had when it came.
func (u *upload) arrivingPiece() (err error) {
	var file *os.File
	var sent blob.Piece
	if piece, _ := u.offer.Blobs.Piece(u.name, u.index); u.urgent && !piece.Complete() {
		go u.offer.want(u.ctx, u.name, u.index)
	}
	for err == nil {
		piece, changed := u.offer.Blobs.Piece(u.name, u.index)
		switch {
		case sent.Length > 0 && piece.Discards > sent.Discards:
			return errRetry
		case u.index != blob.Whole && piece.Length > sent.Length:
			if file == nil {
				if file, err = u.openBlob(); err != nil {
					return err
				}
				defer file.Close()
			}
			err = u.send(io.NewSectionReader(file, int64(u.index)*blob.PieceSize+sent.Length, piece.Length-sent.Length))
			sent = piece
		case piece.Complete():
			return u.sendHash(piece)
		default:
			err = u.await(changed)
		}
	}
	return err
}

func (u *upload) sendHash(piece blob.Piece) error {
	if permit := u.offer.permit.Load(); len(piece.Signature) == 0 && permit != nil {
		piece.Signature = permit.Sign(u.node.key, u.client.Key, statement(u.name, u.index, piece))
	}
	text, err := json.Marshal(piece)
	u.w.WriteHeader(http.StatusOK)
	u.w.Header().Set(http.TrailerPrefix+trailerPiece, string(text))
	return err
}

func (u *upload) status() error {
	complete := u.offer == nil
	if u.offer != nil {
		piece, _ := u.offer.Blobs.Piece(u.name, u.index)
		complete = piece.Complete()
		u.w.Header().Set(headerProgress, strconv.FormatUint(u.offer.progress.Load(), 10))
	}
	if complete {
		u.w.Header().Set(headerComplete, "true")
	}
	return nil
}

func (u *upload) metaFile() (err error) {
	if u.name != ListingFile && u.name != manifest.File {
		return errGone
	}
	var file *os.File
	switch {
	case u.offer == nil:
		file, err = os.OpenInRoot(u.files.MetaDir, u.name)
	case u.name == ListingFile && u.await(u.offer.listed) != nil:
		return errGone
	default:
		file, err = u.offer.meta.Open(u.name)
	}
	if err != nil {
		return err
	}
	defer file.Close()
	return u.send(file)
}

func (u *upload) openBlob() (*os.File, error) {
	name, packed := strings.CutPrefix(u.name, blob.PackedPrefix)
	switch {
	case name != "" && !filepath.IsLocal(name):
		return nil, errGone
	case u.offer != nil && packed:
		return u.offer.packed.Open(name)
	case u.offer != nil:
		return u.offer.home.Open(filepath.Join(u.offer.dataName, name))
	case packed:
		return os.OpenInRoot(u.files.PackedDir, name)
	case name == "":
		return os.Open(u.files.DataPath)
	}
	return os.OpenInRoot(u.files.DataPath, name)
}

// await waits for a channel to close. A nil one is errGone.
func (u *upload) await(changed <-chan struct{}) error {
	select {
	case <-changed:
		return nil
	default:
	}
	// The caller may wait for us only if we joined the entry's line before it did, so nodes never wait in a circle.
	if changed == nil || u.offer.ticket.Load() >= u.client.Ticket {
		return errGone
	}
	u.begun = true
	if err := http.NewResponseController(u.w).Flush(); err != nil {
		return err
	}
	select {
	case <-changed:
		return nil
	case <-u.ctx.Done():
		return u.ctx.Err()
	}
}

// send takes one of the receiver's buffers for each write, so that a large piece does not hold up small ones.
func (u *upload) send(data io.Reader) (err error) {
	buffers := u.connection.receiver.buffers
	for more := true; more && err == nil; buffers.Release(1) {
		u.begun = true
		if err := buffers.Take(u.ctx, nil); err != nil {
			return err
		}
		blob.WithBuffer(func(buffer []byte) {
			n, readErr := io.ReadFull(data, buffer)
			more = readErr == nil // The caller notices if the bytes end too early.
			err = u.write(buffer[:n])
		})
	}
	return err
}

func (u *upload) write(data []byte) error {
	u.node.sent(int64(len(data)))
	return u.connection.batch(func() error {
		_, err := u.w.Write(data)
		return err
	})
}

const sendBufferSize = blob.BlockSize
