package s3

import (
	"context"
	"encoding/xml"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/minio/minio-go/v7/pkg/s3utils"
	"github.com/minio/minio-go/v7/pkg/signer"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// requestTimeout bounds each request of a Resolve.
	requestTimeout = 15 * time.Second
	maxPageBytes   = 32 << 20
	emptySHA256    = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
)

// client sends signed requests to one bucket. It uses minio-go's signer but not its Client, which
// hides Retry-After, and refuses an object whose Expires header it cannot parse.
type client struct {
	Account
	bucket string
	// unknownKeys has the Secret's keys that mean nothing to S3, for messages.
	unknownKeys []string
	http        *http.Client
	// region is the Secret's, until the server names another.
	region atomic.Pointer[string]
}

func newClient(bucket string, config source.Config) (*client, error) {
	account, err := AccountOf(config.Secret, bucket)
	if err != nil {
		return nil, err
	}
	c := &client{Account: account, bucket: bucket, unknownKeys: unknownKeysOf(config.Secret)}
	c.region.Store(&account.Region)
	if c.http, err = config.Network.Client(nil); err != nil {
		return nil, err
	}
	c.http.Transport, err = account.Transport(config.Network)
	return c, err
}

// url is the address of key, or of the bucket if key is empty.
func (c *client) url(region, key string) *url.URL {
	var target url.URL
	bucketInHost := c.BucketInHost
	if c.Endpoint != nil {
		target = *c.Endpoint
	} else {
		target = url.URL{Scheme: "https", Host: "s3." + region + ".amazonaws.com"}
		if strings.HasPrefix(region, "cn-") {
			target.Host += ".cn"
		}
		bucketInHost = hostLabel.MatchString(c.bucket)
	}
	if bucketInHost {
		target.Host = c.bucket + "." + target.Host
	} else {
		target.Path += "/" + c.bucket
	}
	target.Path += "/" + key
	target.RawPath = s3utils.EncodePath(target.Path)
	return &target
}

// get returns a successful response. If the server says that the bucket is in another region, it asks once more there.
func (c *client) get(ctx context.Context, key string, query url.Values, header http.Header) (*http.Response, error) {
	region := *c.region.Load()
	resp, err := c.getIn(ctx, region, key, query, header)
	if response, ok := errors.AsType[*responseError](err); ok && response.region != "" && response.region != region {
		c.region.Store(&response.region)
		return c.getIn(ctx, response.region, key, query, header)
	}
	return resp, err
}

func (c *client) getIn(
	ctx context.Context, region, key string, query url.Values, header http.Header,
) (*http.Response, error) {
	target := c.url(region, key)
	target.RawQuery = s3utils.QueryEncode(query)
	req := (&http.Request{Method: http.MethodGet, URL: target}).WithContext(ctx)
	req.Header = http.Header{"User-Agent": {"jobcache"}, "Accept-Encoding": {"identity"}}
	maps.Copy(req.Header, header)
	if c.RequesterPays {
		req.Header.Set("X-Amz-Request-Payer", "requester")
	}
	if c.AccessKey != "" {
		req.Header.Set("X-Amz-Content-Sha256", emptySHA256)
		req = signer.SignV4(*req, c.AccessKey, c.SecretKey, c.Token, region)
	}
	resp, err := c.http.Do(req)
	if err != nil {
		if errors.Is(err, http.ErrSchemeMismatch) {
			return nil, fault.New(fault.InvalidSpec,
				"%s speaks plain HTTP: start the Secret's AWS_ENDPOINT_URL with http://", target.Host)
		}
		return nil, source.TransportFault(err)
	}
	if resp.StatusCode == http.StatusOK || resp.StatusCode == http.StatusPartialContent {
		return resp, nil
	}
	defer resp.Body.Close()
	return nil, c.explain(resp, target, key)
}

// page decodes one page of a listing, whose keys are to be read with decodeKey.
func (c *client) page(ctx context.Context, query url.Values, into any) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	query.Set("encoding-type", "url")
	resp, err := c.get(ctx, "", query, nil)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return source.DecodeResponse(ctx, resp.Body, maxPageBytes, func(body []byte) error {
		if xml.Unmarshal(body, into) != nil {
			return notS3Error(resp.Request.URL.Host, "no listing")
		}
		return nil
	})
}

// decodeKey undoes a listing's encoding, which not every server applies when asked.
func decodeKey(key, encodingType string) (string, error) {
	if encodingType != "url" {
		return key, nil
	}
	decoded, err := url.QueryUnescape(key)
	if err != nil {
		return "", fault.New(fault.SourceUnavailable,
			"the server lists a malformed key, %.200q: rename that object, or name a prefix without it", key)
	}
	return decoded, nil
}

func notS3Error(host, what string) error {
	return fault.New(fault.InvalidSpec, "%s answered with %s, unlike an S3 server: "+
		"check that the Secret's AWS_ENDPOINT_URL names the API, and not a web console", host, what)
}
