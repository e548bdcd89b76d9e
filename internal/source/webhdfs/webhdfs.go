// Package webhdfs reads webhdfs:// and swebhdfs:// URIs over Hadoop's REST API.
package webhdfs

import (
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
	p := &protocol{cluster: cluster, client: client, scheme: "http", token: readToken{turn: make(chan struct{}, 1)}}
	if config.URI.Scheme == "swebhdfs" {
		p.scheme = "https"
	}
	return hadoop.NewSource(cluster, p), nil
}

type fileStatus struct {
	PathSuffix, Type, Permission, Owner, Group string
	Length, ModificationTime                   int64
	FileID                                     uint64
	ACLBit, EncBit                             bool
}

var fileTypes = map[string]fs.FileMode{"FILE": 0, "DIRECTORY": fs.ModeDir, "SYMLINK": fs.ModeSymlink}

func (s fileStatus) status(nameNode string) (hadoop.Status, error) {
	kind, known := fileTypes[s.Type]
	bits, err := strconv.ParseUint(s.Permission, 8, 16)
	if !known || err != nil || s.Length < 0 {
		return hadoop.Status{}, notWebHDFS(nameNode)
	}
	return hadoop.Status{
		Name: s.PathSuffix, Mode: kind | fs.FileMode(bits).Perm(), Owner: s.Owner, Group: s.Group,
		Size: s.Length, ModTime: s.ModificationTime, FileID: s.FileID, HasACL: s.ACLBit, Encrypted: s.EncBit,
	}, nil
}

func (p *protocol) Stat(ctx context.Context, nameNode, path string) (hadoop.Status, error) {
	var answer struct{ FileStatus fileStatus }
	if err := p.ask(ctx, nameNode, path, url.Values{"op": {"GETFILESTATUS"}}, &answer); err != nil {
		return hadoop.Status{}, err
	}
	return answer.FileStatus.status(nameNode)
}

// CheckRead reads a byte where asking would not do: a key is guarded by the KMS, and an older HttpFS has no CHECKACCESS.
func (p *protocol) CheckRead(ctx context.Context, nameNode, path string, file hadoop.Status) error {
	if !file.Encrypted {
		err := p.ask(ctx, nameNode, path, url.Values{"op": {"CHECKACCESS"}, "fsaction": {"r--"}}, nil)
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

func (p *protocol) Open(ctx context.Context, nameNode, path string, offset, length int64, accept func(hadoop.Status) error) (io.ReadCloser, error) {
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
		return nil, fault.New(fault.SourceUnavailable, "%s offered %d bytes of %q where %d were asked for: check any proxy before it", resp.Request.URL.Host, resp.ContentLength, path, length)
	}
	return resp.Body, nil
}

func (p *protocol) Close() error {
	p.cancelToken()
	p.client.CloseIdleConnections()
	return nil
}
