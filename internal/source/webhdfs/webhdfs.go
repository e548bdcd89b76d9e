// Package webhdfs reads webhdfs:// and swebhdfs:// URIs over Hadoop's REST API.
package webhdfs

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"strconv"
	"sync/atomic"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hadoop"
)

// protocol is a hadoop.Protocol over HTTP.
type protocol struct {
	cluster *hadoop.Cluster
	client  *http.Client
	scheme  string
	token   readToken
	// noBatches is set once a server has turned out not to know LISTSTATUS_BATCH.
	noBatches atomic.Bool
	// noBlocks is the same for GET_BLOCK_LOCATIONS, which an older HttpFS lacks.
	noBlocks atomic.Bool
}

// New returns the source of a webhdfs:// or swebhdfs:// URI. It dials nothing yet.
func New(config source.Config) (source.Source, error) {
	cluster, err := hadoop.NewCluster(config)
	if err != nil {
		return nil, err
	}
	client, err := cluster.HTTPClient(config)
	if err != nil {
		return nil, err
	}
	p := &protocol{cluster: cluster, client: client, scheme: "http", token: readToken{lock: make(chan struct{}, 1)}}
	if config.URI.Scheme == "swebhdfs" {
		p.scheme = "https"
	}
	return hadoop.NewSource(cluster, p), nil
}

type fileStatus struct {
	PathSuffix, Type, Permission, Owner, Group string
	Length, ModificationTime, BlockSize        int64
	FileID                                     uint64
	ACLBit, EncBit                             bool
}

var fileTypes = map[string]fs.FileMode{"FILE": 0, "DIRECTORY": fs.ModeDir, "SYMLINK": fs.ModeSymlink}

func (s fileStatus) status(nameNode string) (hadoop.Status, error) {
	kind, known := fileTypes[s.Type]
	bits, err := strconv.ParseUint(s.Permission, 8, 16)
	if !known || err != nil || s.Length < 0 {
		return hadoop.Status{}, notWebHDFSError(nameNode)
	}
	return hadoop.Status{
		Name: s.PathSuffix, Mode: kind | fs.FileMode(bits).Perm(), Owner: s.Owner, Group: s.Group,
		Size: s.Length, ModTime: s.ModificationTime, FileID: s.FileID, HasACL: s.ACLBit, Encrypted: s.EncBit,
		BlockSize: s.BlockSize,
	}, nil
}

func (p *protocol) Stat(ctx context.Context, nameNode, path string) (hadoop.Status, error) {
	var result struct{ FileStatus fileStatus }
	if err := p.getJSON(ctx, nameNode, path, url.Values{"op": {"GETFILESTATUS"}}, &result); err != nil {
		return hadoop.Status{}, err
	}
	return result.FileStatus.status(nameNode)
}

// IsObserver asks the page that NameNodes have for load balancers. One that lacks it is older than observers.
func (p *protocol) IsObserver(ctx context.Context, nameNode string) (bool, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, p.scheme+"://"+nameNode+"/isActive", nil)
	if err != nil {
		return false, source.TransportFault(err)
	}
	resp, err := p.client.Do(req)
	if err != nil {
		return false, source.TransportFault(err)
	}
	defer resp.Body.Close()
	page, _ := io.ReadAll(io.LimitReader(resp.Body, maxExceptionBytes)) // A partial page is good enough.
	return resp.StatusCode == http.StatusMethodNotAllowed && bytes.Contains(page, []byte("not Active")), nil
}

// IsOpen asks for the file's blocks, as Hadoop's own client does. A status does not tell.
func (p *protocol) IsOpen(ctx context.Context, nameNode, path string, size int64) (bool, error) {
	if !p.noBlocks.Load() {
		var result struct {
			LocatedBlocks *struct {
				FileLength          int64
				IsUnderConstruction bool
			}
		}
		query := url.Values{"op": {"GET_BLOCK_LOCATIONS"}, "offset": {"0"}, "length": {"1"}}
		err := p.getJSON(ctx, nameNode, path, query, &result)
		if blocks := result.LocatedBlocks; err == nil && blocks != nil {
			return blocks.IsUnderConstruction || blocks.FileLength != size, nil
		}
		if err != nil && !errors.Is(err, errBadRequest) {
			return false, err
		}
		p.noBlocks.Store(true)
	}
	return p.hasBytesPast(ctx, nameNode, path, size)
}

// hasBytesPast reports whether a file has a byte past its stated length, which only a writer's unfinished block can hold.
func (p *protocol) hasBytesPast(ctx context.Context, nameNode, path string, size int64) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	last := max(size-1, 0) // Some servers refuse an offset at the end.
	query := url.Values{"op": {"OPEN"}, "offset": {strconv.FormatInt(last, 10)}, "length": {"2"}}
	resp, err := p.sendWithToken(ctx, nameNode, path, query)
	if err != nil {
		return false, err
	}
	defer resp.Body.Close()
	read, err := io.Copy(io.Discard, io.LimitReader(resp.Body, 2))
	if last+read > size {
		return true, nil
	}
	if errors.Is(err, io.ErrUnexpectedEOF) && last+read == size {
		return false, nil // The server announced the length that was asked for.
	}
	return false, source.TransportFault(err)
}

// CheckRead uses CHECKACCESS. It reads a byte instead if the file is encrypted, because the KMS has its own rules,
// or if the server is an older HttpFS without that operation.
func (p *protocol) CheckRead(ctx context.Context, nameNode, path string, file hadoop.Status) error {
	if !file.Encrypted {
		err := p.getJSON(ctx, nameNode, path, url.Values{"op": {"CHECKACCESS"}, "fsaction": {"r--"}}, nil)
		if !errors.Is(err, errBadRequest) {
			return err
		}
	}
	body, err := p.read(ctx, nameNode, path, 0, min(file.Size, 1))
	if err != nil {
		return err
	}
	return body.Close()
}

func (p *protocol) Open(
	ctx context.Context, nameNode, path string, offset, length int64, accept func(hadoop.Status) error,
) (io.ReadCloser, error) {
	status, err := p.Stat(ctx, nameNode, path)
	if err != nil {
		return nil, err
	}
	if err := accept(status); err != nil {
		return nil, err
	}
	return p.read(ctx, nameNode, path, offset, length)
}

func (p *protocol) read(ctx context.Context, nameNode, path string, offset, length int64) (io.ReadCloser, error) {
	query := url.Values{"op": {"OPEN"}, "offset": {strconv.FormatInt(offset, 10)}, "length": {strconv.FormatInt(length, 10)}}
	resp, err := p.sendWithToken(ctx, nameNode, path, query)
	if err != nil {
		return nil, err
	}
	if resp.ContentLength >= 0 && resp.ContentLength != length {
		_ = resp.Body.Close()
		return nil, fault.New(fault.SourceUnavailable, "%s offered %d bytes of %q where %d were asked for: "+
			"check any proxy before it", resp.Request.URL.Host, resp.ContentLength, path, length)
	}
	return resp.Body, nil
}

func (p *protocol) Close() error {
	p.cancelToken()
	p.client.CloseIdleConnections()
	return nil
}
