package s3

import (
	"cmp"
	"encoding/xml"
	"fmt"
	"io"
	"net/http"
	"regexp"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// refusal is an answer other than success.
type refusal struct {
	explained *fault.Error
	status    int
	code      string
	// region is where the server says that the bucket is, if it does.
	region string
}

func (r *refusal) Error() string { return r.explained.Error() }

func (r *refusal) Unwrap() error { return r.explained }

// errorCode matches what is safe to show. An error's Message is not, as it may quote the credential.
var errorCode = regexp.MustCompile(`^[A-Za-z]{1,64}$`)

type advice struct {
	reason fault.Reason
	remedy string
}

var adviceByCode = map[string]advice{
	"NoSuchBucket":          {fault.NotFound, "check the bucket's name, and the Secret's AWS_ENDPOINT_URL"},
	"NoSuchKey":             {fault.NotFound, "check the URI, letter case included"},
	"NoSuchVersion":         {fault.NotFound, "check the URI's versionId"},
	"InvalidAccessKeyId":    {fault.AccessDenied, "check the Secret's AWS_ACCESS_KEY_ID, and its AWS_ENDPOINT_URL if the server is not AWS"},
	"SignatureDoesNotMatch": {fault.AccessDenied, "check the Secret's AWS_SECRET_ACCESS_KEY"},
	"ExpiredToken":          {fault.AccessDenied, "renew the Secret's keys and AWS_SESSION_TOKEN"},
	"InvalidToken":          {fault.AccessDenied, "check the Secret's AWS_SESSION_TOKEN"},
	"InvalidTokenId":        {fault.AccessDenied, "check the Secret's AWS_SESSION_TOKEN"},
	"InvalidObjectState":    {fault.AccessDenied, "the object is archived, so restore it first"},
	"RequestTimeTooSkewed":  {fault.SourceUnavailable, "correct the clock of the node or of the server"},
	"RequestTimeout":        {fault.SourceUnavailable, "check the network between the node and the server"},

	"PermanentRedirect":            {fault.InvalidSpec, regionRemedy},
	"AuthorizationHeaderMalformed": {fault.InvalidSpec, regionRemedy},
}

const regionRemedy = "set the Secret's AWS_REGION, and its AWS_ENDPOINT_URL if it has one, to the bucket's region"

// explain reads the failed response to a request for key, or for a listing if key is empty.
func (c *client) explain(resp *http.Response, key string) error {
	var body struct{ Code, Region string }
	_ = xml.NewDecoder(io.LimitReader(resp.Body, 64<<10)).Decode(&body) // A proxy's page leaves just the status to go by.
	answer := &refusal{explained: source.StatusFault(resp), status: resp.StatusCode}
	if region := cmp.Or(resp.Header.Get("X-Amz-Bucket-Region"), body.Region); regionName.MatchString(region) {
		answer.region = region
	}
	if !errorCode.MatchString(body.Code) {
		return answer
	}
	answer.code = body.Code
	known, ok := adviceByCode[body.Code]
	if !ok && resp.StatusCode == http.StatusForbidden {
		known, ok = advice{fault.AccessDenied, c.accessRemedy(key)}, true
	}
	if !ok {
		general := answer.explained
		answer.explained = fault.New(general.Reason, "%s: %w", body.Code, general)
		answer.explained.RetryAfter = general.RetryAfter
		return answer
	}
	subject := fmt.Sprintf("the bucket %q", c.bucket)
	if key != "" {
		subject = fmt.Sprintf("%.300q in %s", key, subject)
	}
	answer.explained = fault.New(known.reason, "%s answered %s for %s: %s", resp.Request.URL.Host, body.Code, subject, known.remedy)
	return answer
}

func (c *client) accessRemedy(key string) string {
	switch {
	case c.AccessKey == "":
		return "check the URI, or give the item a secretRef with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, as the request was anonymous"
	case key == "":
		return "allow these keys s3:ListBucket, which a directory needs"
	}
	return "allow these keys s3:GetObject, and check the URI, as a missing object gets this answer too without s3:ListBucket"
}
