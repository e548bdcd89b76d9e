package staging

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hdfs"
)

// connections is how many of a folder's files are uploaded at the same time.
const connections = 8

// Area is a directory in HDFS or S3. It holds each file or folder as HASH/NAME.
type Area struct {
	URI *url.URL
	// Secret has the keys that an item's Secret has.
	Secret source.Secret
	// Private makes a missing HDFS directory readable only by its owner when it is created.
	Private bool
}

// store is one connection to an area. A put is atomic, so a file is either complete or absent.
type store interface {
	has(ctx context.Context, name string, size int64) (bool, error)
	put(ctx context.Context, name string, data io.Reader, size int64) error
	io.Closer
}

// NewArea validates a URI. It does not connect.
func NewArea(raw string) (*Area, error) {
	uri, _, err := source.ParseURI(raw, "")
	if err != nil || !slices.Contains([]string{"hdfs", "s3", "s3a"}, uri.Scheme) || uri.User != nil || uri.RawQuery != "" {
		return nil, errors.New("--staging takes a directory such as hdfs://namenode:8020/user/me/staging " +
			"or s3://bucket/staging, or a path with -fs; credentials go in --secret")
	}
	return &Area{URI: uri}, nil
}

// Locate returns the URI under which Upload puts l.
func (a *Area) Locate(l *Local) string { return a.locate(l).String() }

func (a *Area) locate(l *Local) *url.URL {
	uri := &url.URL{Scheme: a.URI.Scheme, Host: a.URI.Host, Path: path.Join("/", a.URI.Path, l.Hash, l.Name)}
	if l.Folder {
		uri.Path += "/"
	}
	return uri
}

// Uploaded counts what an upload sent.
type Uploaded struct{ Files, Bytes int64 }

// Upload sends those of l's files that the area lacks, so it also finishes an upload that was cut short.
func (a *Area) Upload(ctx context.Context, l *Local) (Uploaded, error) {
	var next, files, bytes atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for range min(connections, len(l.files)) {
		group.Go(func() error {
			to, err := a.open(ctx)
			if err != nil {
				return err
			}
			defer to.Close()
			for i := next.Add(1) - 1; i < int64(len(l.files)) && ctx.Err() == nil; i = next.Add(1) - 1 {
				sent, err := l.upload(ctx, to, l.files[i])
				if err != nil {
					return fmt.Errorf("%s: %w", l.onDisk(l.files[i].path), err)
				}
				if sent {
					files.Add(1)
					bytes.Add(l.files[i].size)
				}
			}
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil {
		return Uploaded{}, fmt.Errorf("uploading to %s: %w", source.Redact(a.URI), err)
	}
	return Uploaded{Files: files.Load(), Bytes: bytes.Load()}, nil
}

// CheckReadable checks that the cluster will be able to read an upload in HDFS. It uses only the items' Secret, and
// none of this machine's configuration.
func (a *Area) CheckReadable(ctx context.Context, l *Local, secret source.Secret) error {
	network, err := source.NewNetwork(source.Policy{})
	if err != nil {
		return err
	}
	from, err := hdfs.New(source.Config{URI: a.locate(l), Secret: secret, Network: network})
	if err != nil {
		return err
	}
	defer from.Close()
	_, err = from.Resolve(ctx, func(string) bool { return true })
	return err
}

func (a *Area) open(ctx context.Context) (store, error) {
	network, err := source.NewNetwork(source.Policy{})
	if err != nil {
		return nil, err
	}
	config := source.Config{URI: a.URI, Secret: a.Secret, Network: network}
	if a.URI.Scheme == "hdfs" {
		return openHDFS(ctx, config, a.Private)
	}
	return openS3(config)
}

func (l *Local) upload(ctx context.Context, to store, f file) (sent bool, err error) {
	name := path.Join(l.Hash, l.Name, f.path)
	if has, err := to.has(ctx, name, f.size); has || err != nil {
		return false, err
	}
	opened, err := os.Open(l.onDisk(f.path))
	if err != nil {
		return false, err
	}
	defer opened.Close()
	return true, to.put(ctx, name, &verifyingReader{ctx: ctx, from: opened, file: f, sum: sha256.New()}, f.size)
}
