// Package s3 reads s3:// and s3a:// URIs from AWS, and from servers that speak its protocol.
package s3

import (
	"context"
	"errors"
	"net/url"
	"strings"
	"sync/atomic"

	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/spill"
)

type bucketSource struct {
	*client
	// key is an object's key, or a directory's prefix.
	key       string
	directory bool
	// versionID is the version that the URI asks for, if any.
	versionID string
	spill     *spill.Dir
	// replaced is the pinned version last seen to be no longer its object's newest.
	replaced atomic.Pointer[oldVersion]
}

// New returns the source of s3://bucket/key[?versionId=ID], or of all below s3://bucket/[prefix/].
func New(config source.Config) (source.Source, error) {
	uri := config.URI
	if uri.User != nil {
		return nil, fault.New(fault.InvalidSpec,
			"an S3 URI takes no keys before the @: put them in a Secret, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	}
	if strings.Contains(uri.Host, ":") || s3utils.CheckValidBucketName(uri.Host) != nil {
		return nil, fault.New(fault.InvalidSpec, "%q is not a bucket's name: "+
			"write the URI like s3://bucket/key, and put the server's address in the Secret's AWS_ENDPOINT_URL", uri.Host)
	}
	src := &bucketSource{key: strings.TrimPrefix(uri.Path, "/"), spill: config.Spill}
	src.directory = src.key == "" || strings.HasSuffix(src.key, "/")
	if uri.RawQuery != "" {
		query, err := url.ParseQuery(strings.ReplaceAll(uri.RawQuery, "+", "%2B")) // AWS's version ids may hold a plus.
		src.versionID = query.Get("versionId")
		if err != nil || len(query) != 1 || src.versionID == "" || src.directory {
			return nil, fault.New(fault.InvalidSpec, "the only query of an S3 URI is one object's ?versionId=ID: "+
				"write a ? in a key as %%3F, a wildcard under include, and a presigned URL with https://")
		}
	}
	var err error
	if src.client, err = newClient(uri.Host, config); err != nil {
		return nil, err
	}
	return src, nil
}

func (s *bucketSource) Resolve(ctx context.Context, keep func(string) bool) (source.Resolution, error) {
	resolved := source.Resolution{Directory: s.directory}
	var err error
	if s.directory {
		resolved.Listing, err = s.list(ctx, keep)
	} else {
		resolved.Blobs, resolved.Version, err = s.pinObject(ctx)
	}
	if err != nil {
		return source.Resolution{}, s.diagnose(ctx, err)
	}
	resolved.Origin = s.url(*s.region.Load(), s.key).String()
	return resolved, nil
}

func (s *bucketSource) Close() error {
	s.http.CloseIdleConnections()
	return nil
}

// hasStatus reports whether err is the server's answer with that status.
func hasStatus(err error, status int) bool {
	response, ok := errors.AsType[*responseError](err)
	return ok && response.status == status
}

// hasCode reports whether err is the server's answer with that error code.
func hasCode(err error, code string) bool {
	response, ok := errors.AsType[*responseError](err)
	return ok && response.code == code
}

func versionQuery(versionID string) url.Values {
	if versionID == "" {
		return nil
	}
	return url.Values{"versionId": {versionID}}
}
