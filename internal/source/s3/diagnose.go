package s3

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// diagnosisTimeout bounds all the requests that look for a failure's cause.
const diagnosisTimeout = 3 * time.Second

// diagnose looks for the mistake behind a failed Resolve. S3 gives the same error for many mistakes, so each check
// repeats the request with one thing corrected, and reports that mistake only if the correction helps.
func (s *bucketSource) diagnose(ctx context.Context, failure error) error {
	ctx, cancel := context.WithTimeout(ctx, diagnosisTimeout)
	defer cancel()
	checks := []func(context.Context, error) error{s.diagnoseTLS}
	reason := fault.ReasonOf(failure)
	_, responded := errors.AsType[*responseError](failure)
	if responded && reason != fault.SourceUnavailable || reason == fault.NotFound {
		checks = append(checks, s.diagnoseBucketInEndpoint, s.diagnoseRequesterPays, s.diagnoseDoubledSlash, s.diagnoseWildcard)
	}
	for _, check := range checks {
		if cause := check(ctx, failure); cause != nil {
			return cause
		}
	}
	return failure
}

// try reads the first byte of key, or lists its first object, with a changed account.
func (s *bucketSource) try(ctx context.Context, account Account, key string) error {
	trial := &client{Account: account, bucket: s.bucket, http: s.http}
	trial.region.Store(s.region.Load())
	if !s.directory {
		_, err := trial.stat(ctx, key, s.versionID, acceptGzip)
		return err
	}
	_, found, err := trial.firstWithPrefix(ctx, key)
	if err == nil && !found {
		return fault.New(fault.NotFound, "the prefix is empty")
	}
	return err
}

// diagnoseTLS finds plain HTTP sent to a TLS port, which servers answer with a bare 400, an alert or a closed connection.
func (s *bucketSource) diagnoseTLS(ctx context.Context, failure error) error {
	response, responded := errors.AsType[*responseError](failure)
	bare400 := responded && response.status == http.StatusBadRequest && response.code == ""
	network, _ := errors.AsType[*net.OpError](failure)
	broken := !responded && fault.ReasonOf(failure) == fault.SourceUnavailable &&
		!errors.Is(failure, context.DeadlineExceeded) && (network == nil || network.Op != "dial")
	if s.Endpoint == nil || s.Endpoint.Scheme != "http" || s.Endpoint.Port() == "" || !bare400 && !broken {
		return nil
	}
	account, secure := s.Account, *s.Endpoint
	secure.Scheme, account.Endpoint = "https", &secure
	err := s.try(ctx, account, s.key)
	_, responded = errors.AsType[*responseError](err)
	_, hasCertificate := errors.AsType[*tls.CertificateVerificationError](err)
	if err != nil && !responded && !hasCertificate {
		return nil
	}
	return fault.New(fault.InvalidSpec, "%s speaks only TLS: set the Secret's AWS_ENDPOINT_URL to %s", secure.Host, &secure)
}

// diagnoseBucketInEndpoint finds an endpoint that is the bucket's address, and not the server's.
func (s *bucketSource) diagnoseBucketInEndpoint(ctx context.Context, failure error) error {
	if s.Endpoint == nil {
		return nil
	}
	account, corrected := s.Account, *s.Endpoint
	account.Endpoint = &corrected
	if path, found := strings.CutSuffix(corrected.Path, "/"+s.bucket); found {
		corrected.Path = path
		cause := fmt.Sprintf("the Secret's endpoint ends in the bucket's name, which requests then have twice: "+
			"set AWS_ENDPOINT_URL to %s", &corrected)
		if s.try(ctx, account, s.key) != nil {
			return fmt.Errorf("%w; also, %s", failure, cause)
		}
		return fault.New(fault.InvalidSpec, "%s", cause)
	}
	host, found := strings.CutPrefix(corrected.Host, s.bucket+".")
	if !found || s.BucketInHost {
		return nil
	}
	corrected.Host, account.BucketInHost = host, true // The same host is dialled.
	if s.try(ctx, account, s.key) != nil {
		return nil //nolint:nilerr // The cause is another one.
	}
	return fault.New(fault.InvalidSpec,
		"the host of the Secret's endpoint has the bucket's name, which requests then have twice: "+
			"set AWS_ENDPOINT_URL to %s, and add %s=true", &corrected, virtualBucketKey)
}

// diagnoseRequesterPays finds such a bucket, for which AWS gives a bare AccessDenied.
// The trial is charged as one request.
func (s *bucketSource) diagnoseRequesterPays(ctx context.Context, failure error) error {
	response, responded := errors.AsType[*responseError](failure)
	unexplained := responded && response.status == http.StatusForbidden && !response.hasKnownCause()
	if !unexplained || s.AccessKey == "" || s.RequesterPays {
		return nil
	}
	paying := s.Account
	paying.RequesterPays = true
	// A directory may have been listed, and one of its files denied. So the same trial must fail without paying.
	if s.try(ctx, paying, s.key) != nil || s.directory && s.try(ctx, s.Account, s.key) == nil {
		return nil //nolint:nilerr // The cause is another one.
	}
	return fault.New(fault.AccessDenied,
		"the bucket %q is Requester Pays: to accept the charges for requests and downloads, "+
			"add %s=requester to the Secret", s.bucket, payerKey)
}

// diagnoseDoubledSlash finds a slip in the URI, or a server or proxy that cannot take such a key.
func (s *bucketSource) diagnoseDoubledSlash(ctx context.Context, failure error) error {
	if !strings.Contains("/"+s.key, "//") {
		return nil
	}
	rejected := hasCode(failure, "SignatureDoesNotMatch") || hasStatus(failure, http.StatusBadRequest)
	single := source.WithoutEmptyElements(s.key)
	if s.directory && single != "" {
		single += "/"
	}
	err := s.try(ctx, s.Account, single)
	switch {
	case err == nil:
		return fault.New(fault.NotFound, "the URI has two slashes in a row, which S3 takes as part of the key, "+
			"but %.300q exists: write one slash", single)
	case fault.ReasonOf(err) == fault.NotFound && rejected:
		return fault.New(fault.InvalidSpec,
			"the key %.300q has two slashes in a row, which this server, or a proxy before it, "+
				"merges or refuses: correct the URI, or copy the object to a key without them", s.key)
	}
	return nil
}

// diagnoseWildcard finds a shell pattern in the key. Without s3:ListBucket, a missing object is denied.
func (s *bucketSource) diagnoseWildcard(_ context.Context, failure error) error {
	advice := source.WildcardAdvice(s.key)
	switch {
	case advice == "":
		return nil
	case hasCode(failure, "AccessDenied"):
		return fault.New(fault.AccessDenied, "the server answered AccessDenied for %.300q in the bucket %q, and %s; "+
			"a directory needs s3:ListBucket", s.key, s.bucket, advice)
	case fault.ReasonOf(failure) == fault.NotFound && !hasCode(failure, "NoSuchBucket"),
		hasCode(failure, "XMinioInvalidObjectName"):
		return fault.New(fault.NotFound, "the bucket %q has no %.300q, and %s", s.bucket, s.key, advice)
	}
	return nil
}
