package staging

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/s3"
)

// partSize is how much each connection buffers in memory. A file that needs more than 10,000 parts gets larger ones.
const partSize = 16 << 20

type bucket struct {
	client       *minio.Client
	transport    *http.Transport
	name, prefix string
}

func openS3(config source.Config) (store, error) {
	account, err := s3.AccountOf(config.Secret, config.URI.Host)
	if err != nil {
		return nil, err
	}
	transport, err := account.Transport(config.Network)
	if err != nil {
		return nil, err
	}
	transport.Proxy = http.ProxyFromEnvironment
	host, options := "s3.amazonaws.com", &minio.Options{
		Creds:     credentials.NewStaticV4(account.AccessKey, account.SecretKey, account.Token),
		Transport: transport, Secure: true, MaxRetries: 3,
	}
	// A Secret without a region also reads as us-east-1, so in that case let the client ask the server.
	if account.Region != "us-east-1" {
		options.Region = account.Region
	}
	if endpoint := account.Endpoint; endpoint != nil {
		if endpoint.Path != "" {
			return nil, errors.New("an endpoint with a path takes no uploads; " +
				"give the server's own address in --staging-endpoint")
		}
		host, options.Secure, options.BucketLookup = endpoint.Host, endpoint.Scheme == "https", minio.BucketLookupPath
		if account.BucketInHost {
			options.BucketLookup = minio.BucketLookupDNS
		}
	}
	client, err := minio.New(host, options)
	return &bucket{client: client, transport: transport, name: config.URI.Host, prefix: config.URI.Path}, err
}

func (b *bucket) key(name string) string {
	return strings.TrimPrefix(path.Join("/", b.prefix, name), "/")
}

func (b *bucket) has(ctx context.Context, name string, size int64) (bool, error) {
	info, err := b.client.StatObject(ctx, b.name, b.key(name), minio.StatObjectOptions{})
	// Without s3:ListBucket a missing object is forbidden. The upload then gets the better message.
	if status := minio.ToErrorResponse(err).StatusCode; status == http.StatusNotFound || status == http.StatusForbidden {
		return false, nil
	}
	return err == nil && info.Size == size, explainS3(err)
}

func (b *bucket) put(ctx context.Context, name string, data io.Reader, size int64) error {
	options := minio.PutObjectOptions{SendContentMd5: true, DisableContentSha256: true}
	if size < 10_000*partSize {
		options.PartSize = partSize
	}
	_, err := b.client.PutObject(ctx, b.name, b.key(name), data, size, options)
	return explainS3(err)
}

func (b *bucket) Close() error {
	b.transport.CloseIdleConnections()
	return nil
}

// explainS3 leaves out the server's message, which may quote the credential.
func explainS3(err error) error {
	switch answer := minio.ToErrorResponse(err); {
	case err == nil, errors.Is(err, errChanged), errors.Is(err, context.Canceled):
		return err
	case answer.Code == minio.NoSuchBucket:
		return errors.New("there is no such bucket; create it, or correct --staging")
	case answer.StatusCode == http.StatusForbidden:
		return fmt.Errorf("the server answered %s; check the Secret's keys, "+
			"and allow them s3:PutObject and s3:GetObject there", answer.Code)
	case answer.Code != "":
		return fmt.Errorf("the server answered %.64s (%d); check the Secret's AWS_ENDPOINT_URL and AWS_REGION",
			answer.Code, answer.StatusCode)
	}
	return fmt.Errorf("%w; if this machine reaches the server at another address than the cluster does, "+
		"give that in --staging-endpoint", source.TransportFault(err))
}
