package s3

import (
	"cmp"
	"net/url"
	"regexp"
	"strconv"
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

// settings is what a Secret says about the server and the caller.
type settings struct {
	accessKey, secretKey, token string
	// endpoint is nil for AWS.
	endpoint    *url.URL
	firstRegion string
	// bucketInHost is true if a custom endpoint wants the bucket before its name, and not in the path.
	bucketInHost bool
	extraCA      []byte
}

func readSettings(secret source.Secret) (settings, error) {
	set := settings{
		accessKey:   secret.Text(accessKeyKeys...),
		secretKey:   secret.Text(secretKeyKeys...),
		token:       secret.Text(tokenKeys...),
		firstRegion: secret.Text(regionKeys...),
		extraCA:     secret["ca.crt"],
	}
	// AWS's tools take a path here, which means nothing in a Secret. Some operators put the certificates themselves.
	if bundle := secret.Text("AWS_CA_BUNDLE"); secret.Text("ca.crt") == "" && strings.Contains(bundle, "-----BEGIN") {
		set.extraCA = []byte(bundle)
	}
	switch {
	case (set.accessKey == "") != (set.secretKey == ""), set.token != "" && set.accessKey == "":
		return set, fault.New(fault.InvalidSpec, "the Secret has only part of an S3 credential: give it both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	case strings.ContainsFunc(set.accessKey+set.token, unicode.IsControl):
		return set, fault.New(fault.InvalidSpec, "the Secret's AWS_ACCESS_KEY_ID or AWS_SESSION_TOKEN has a line break in it: write each on one line")
	case set.firstRegion != "" && !regionName.MatchString(set.firstRegion):
		return set, fault.New(fault.InvalidSpec, "the Secret's AWS_REGION is not a region's name: write it like eu-west-1, or leave it out")
	}
	if err := set.readEndpoint(secret); err != nil {
		return set, err
	}
	set.firstRegion = cmp.Or(set.firstRegion, "us-east-1")
	return set, nil
}

func (s *settings) readEndpoint(secret source.Secret) error {
	raw := secret.Text(endpointKeys...)
	if raw == "" {
		return nil
	}
	secure, err := flag(secret, "S3_USE_HTTPS", true)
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
	s.firstRegion = cmp.Or(s3utils.GetRegionFromURL(*endpoint), s.firstRegion)
	if awsHost.MatchString(endpoint.Host) && endpoint.Scheme == "https" {
		return nil
	}
	s.endpoint = endpoint
	s.bucketInHost, err = flag(secret, "S3_USE_VIRTUAL_BUCKET", s3utils.IsAliyunOSSEndpoint(*endpoint))
	return err
}

func flag(secret source.Secret, key string, unset bool) (bool, error) {
	text := secret.Text(key)
	if text == "" {
		return unset, nil
	}
	value, err := strconv.ParseBool(text)
	if err != nil {
		return false, fault.New(fault.InvalidSpec, "the Secret's %s is neither true nor false: correct it", key)
	}
	return value, nil
}
