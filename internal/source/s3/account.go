package s3

import (
	"cmp"
	"net/url"
	"regexp"
	"strings"
	"unicode"

	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// The Secret's keys, as AWS's tools, KServe, OpenShift and Hadoop spell them. The first with a value wins.
var (
	accessKeyKeys = []string{"AWS_ACCESS_KEY_ID", "awsAccessKeyID", "fs.s3a.access.key"}
	secretKeyKeys = []string{"AWS_SECRET_ACCESS_KEY", "awsSecretAccessKey", "fs.s3a.secret.key"}
	tokenKeys     = []string{"AWS_SESSION_TOKEN", "fs.s3a.session.token"}
	regionKeys    = []string{"AWS_REGION", "AWS_DEFAULT_REGION", "fs.s3a.endpoint.region"}
	endpointKeys  = []string{"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_S3_ENDPOINT", "S3_ENDPOINT", "fs.s3a.endpoint"}
)

var (
	regionName = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)
	// awsHost matches AWS's plain endpoints, which may be swapped for that of the bucket's region.
	awsHost = regexp.MustCompile(`^s3([.-][a-z]{2}(-[a-z]+)+-\d+)?\.amazonaws\.com(\.cn)?$`)
	// hostLabel matches the buckets whose name a wildcard certificate covers.
	hostLabel = regexp.MustCompile(`^[a-z0-9-]+$`)
)

// Account is what a Secret says about the server and the caller.
type Account struct {
	AccessKey, SecretKey, Token string
	// Endpoint is nil for AWS.
	Endpoint *url.URL
	// Region is the first to try.
	Region string
	// BucketInHost is true if a custom endpoint wants the bucket before its name, and not in the path.
	BucketInHost bool
	ExtraCA      []byte
}

// AccountOf reads a Secret.
func AccountOf(secret source.Secret) (Account, error) {
	set := Account{
		AccessKey: secret.Text(accessKeyKeys...),
		SecretKey: secret.Text(secretKeyKeys...),
		Token:     secret.Text(tokenKeys...),
		Region:    secret.Text(regionKeys...),
		ExtraCA:   secret["ca.crt"],
	}
	// AWS's tools take a path here, which means nothing in a Secret. Some operators put the certificates themselves.
	if bundle := secret.Text("AWS_CA_BUNDLE"); secret.Text("ca.crt") == "" && strings.Contains(bundle, "-----BEGIN") {
		set.ExtraCA = []byte(bundle)
	}
	switch {
	case (set.AccessKey == "") != (set.SecretKey == ""), set.Token != "" && set.AccessKey == "":
		return set, fault.New(fault.InvalidSpec, "the Secret has only part of an S3 credential: give it both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	case strings.ContainsFunc(set.AccessKey+set.Token, unicode.IsControl):
		return set, fault.New(fault.InvalidSpec, "the Secret's AWS_ACCESS_KEY_ID or AWS_SESSION_TOKEN has a line break in it: write each on one line")
	case set.Region != "" && !regionName.MatchString(set.Region):
		return set, fault.New(fault.InvalidSpec, "the Secret's AWS_REGION is not a region's name: write it like eu-west-1, or leave it out")
	}
	if err := set.readEndpoint(secret); err != nil {
		return set, err
	}
	set.Region = cmp.Or(set.Region, "us-east-1")
	return set, nil
}

func (s *Account) readEndpoint(secret source.Secret) error {
	raw := secret.Text(endpointKeys...)
	if raw == "" {
		return nil
	}
	secure, err := secret.Flag("S3_USE_HTTPS", true)
	if err != nil {
		return err
	}
	if !strings.Contains(raw, "://") {
		raw = map[bool]string{true: "https://", false: "http://"}[secure] + raw
	}
	parsed, err := url.Parse(raw)
	if err != nil || parsed.Hostname() == "" || parsed.User != nil || parsed.RawQuery != "" || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return fault.New(fault.InvalidSpec, "the Secret's AWS_ENDPOINT_URL is not a server's address: write it like https://s3.example.org:9000")
	}
	endpoint := &url.URL{Scheme: parsed.Scheme, Host: strings.ToLower(parsed.Host), Path: strings.TrimRight(parsed.Path, "/")}
	s.Region = cmp.Or(s3utils.GetRegionFromURL(*endpoint), s.Region)
	if awsHost.MatchString(endpoint.Host) && endpoint.Scheme == "https" {
		return nil
	}
	s.Endpoint = endpoint
	s.BucketInHost, err = secret.Flag("S3_USE_VIRTUAL_BUCKET", s3utils.IsAliyunOSSEndpoint(*endpoint))
	return err
}
