package s3

import (
	"cmp"
	"net/http"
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
	EndpointKeys  = []string{
		"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_S3_ENDPOINT", "S3_ENDPOINT", "fs.s3a.endpoint",
	}
)

// The keys of the other settings.
const (
	caKey            = "ca.crt"
	caBundleKey      = "AWS_CA_BUNDLE"
	httpsKey         = "S3_USE_HTTPS"
	verifyKey        = "S3_VERIFY_SSL"
	virtualBucketKey = "S3_USE_VIRTUAL_BUCKET"
	anonymousKey     = "awsAnonymousCredential"
	payerKey         = "AWS_REQUEST_PAYER"
	hadoopPayerKey   = "fs.s3a.requester.pays.enabled"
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
	// Unverified is true if the server's certificate is not to be checked.
	Unverified bool
	// RequesterPays is true if the caller accepts the charges of a Requester Pays bucket.
	RequesterPays bool
}

// AccountOf reads a Secret, which is nil if there is none, for use with a bucket.
func AccountOf(secret source.Secret, bucket string) (Account, error) {
	account := Account{
		AccessKey: secret.Text(accessKeyKeys...),
		SecretKey: secret.Text(secretKeyKeys...),
		Token:     secret.Text(tokenKeys...),
		Region:    secret.Text(regionKeys...),
		ExtraCA:   secret.Bytes(caKey),

		Unverified:    isSetTo(secret, verifyKey, false),
		RequesterPays: strings.EqualFold(secret.Text(payerKey), "requester") || isSetTo(secret, hadoopPayerKey, true),
	}
	anonymous := isSetTo(secret, anonymousKey, true)
	if anonymous {
		account.AccessKey, account.SecretKey, account.Token = "", "", ""
	}
	// AWS's tools take a path here, which means nothing in a Secret. Some operators put the certificates themselves.
	if bundle := secret.Text(caBundleKey); account.ExtraCA == nil && strings.Contains(bundle, "-----BEGIN") {
		account.ExtraCA = []byte(bundle)
	}
	switch {
	case (account.AccessKey == "") != (account.SecretKey == ""), account.Token != "" && account.AccessKey == "":
		return account, fault.New(fault.InvalidSpec,
			"the Secret has only part of an S3 credential: give it both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	case strings.ContainsFunc(account.AccessKey+account.Token, unicode.IsControl):
		return account, fault.New(fault.InvalidSpec,
			"the Secret's AWS_ACCESS_KEY_ID or AWS_SESSION_TOKEN has a line break in it: write each on one line")
	case account.Region != "" && !regionName.MatchString(account.Region):
		return account, fault.New(fault.InvalidSpec,
			"the Secret's AWS_REGION is not a region's name: write it like eu-west-1, or leave it out")
	}
	if err := checkMeantForAWS(secret, account.AccessKey != "" || anonymous); err != nil {
		return account, err
	}
	if err := account.readEndpoint(secret, bucket); err != nil {
		return account, err
	}
	account.Region = cmp.Or(account.Region, "us-east-1")
	return account, nil
}

// isSetTo reports whether a key plainly has a truth value. Other tools also take a path or "auto" in these keys.
func isSetTo(secret source.Secret, key string, want bool) bool {
	value, err := secret.Flag(key, !want)
	return err == nil && value == want
}

func (a *Account) readEndpoint(secret source.Secret, bucket string) error {
	raw := secret.Text(EndpointKeys...)
	if raw == "" {
		return nil
	}
	secure, err := secret.Flag(httpsKey, true)
	if err != nil {
		return err
	}
	if !strings.Contains(raw, "://") {
		scheme := "http://"
		if secure {
			scheme = "https://"
		}
		raw = scheme + raw
	}
	parsed, err := url.Parse(raw)
	if err != nil || parsed.Hostname() == "" || parsed.User != nil || parsed.RawQuery != "" ||
		parsed.Scheme != "http" && parsed.Scheme != "https" {
		return fault.New(fault.InvalidSpec,
			"the Secret's AWS_ENDPOINT_URL is not a server's address: write it like https://s3.example.org:9000")
	}
	endpoint := &url.URL{
		Scheme: parsed.Scheme, Host: strings.ToLower(parsed.Host), Path: strings.TrimRight(parsed.Path, "/"),
	}
	a.BucketInHost, err = secret.Flag(virtualBucketKey, s3utils.IsAliyunOSSEndpoint(*endpoint))
	if err != nil && !awsHost.MatchString(endpoint.Host) {
		return err
	}
	// A console shows a bucket's own address. Elsewhere, a host that starts like the bucket may be a coincidence.
	if host, found := strings.CutPrefix(endpoint.Host, bucket+"."); found && strings.Contains(host, ".") &&
		(a.BucketInHost || awsHost.MatchString(host)) {
		endpoint.Host = host
	}
	a.Region = cmp.Or(s3utils.GetRegionFromURL(*endpoint), a.Region)
	if !awsHost.MatchString(endpoint.Host) || endpoint.Scheme != "https" {
		a.Endpoint = endpoint
	}
	return nil
}

// Transport returns a guarded transport that trusts what the Secret says to.
func (a *Account) Transport(network *source.Network) (*http.Transport, error) {
	transport, err := network.Transport(a.ExtraCA)
	if err == nil {
		transport.TLSClientConfig.InsecureSkipVerify = a.Unverified // An item with a Secret is private to its namespace.
	}
	return transport, err
}
