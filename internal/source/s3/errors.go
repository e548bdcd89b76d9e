package s3

import (
	"cmp"
	"compress/gzip"
	"encoding/xml"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// responseError is an error response from the server.
type responseError struct {
	cause  *fault.Error
	status int
	code   string
	// region is where the server says that the bucket is, if it does.
	region string
}

func (r *responseError) Error() string { return r.cause.Error() }

func (r *responseError) Unwrap() error { return r.cause }

// hasKnownCause reports whether the error code alone tells the cause.
func (r *responseError) hasKnownCause() bool {
	_, known := adviceByCode[r.code]
	return known
}

var (
	errorCode = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9.]{0,63}$`)
	// expectedRegion finds the region in a message, which is the only place where some servers name it.
	expectedRegion = regexp.MustCompile(`expecting '([^']+)'`)
	// signedParts matches what a message may repeat of the Authorization header.
	signedParts = regexp.MustCompile(`(?i)(credential|signature|token)=\S+`)
)

type advice struct {
	reason fault.Reason
	remedy string
}

var adviceByCode = map[string]advice{
	"NoSuchBucket":  {fault.NotFound, "check the bucket's name, and the Secret's AWS_ENDPOINT_URL"},
	"NoSuchKey":     {fault.NotFound, "check the URI, letter case included"},
	"NoSuchVersion": {fault.NotFound, "check the URI's versionId"},
	"InvalidAccessKeyId": {fault.AccessDenied, "check the Secret's AWS_ACCESS_KEY_ID, " +
		"its AWS_SESSION_TOKEN if the keys are temporary, and its AWS_ENDPOINT_URL if the server is not AWS"},
	"SignatureDoesNotMatch": {fault.AccessDenied,
		"check the Secret's AWS_SECRET_ACCESS_KEY, and that no proxy changes the request's host or path"},
	"ExpiredToken":   {fault.AccessDenied, "renew the Secret's keys and AWS_SESSION_TOKEN"},
	"InvalidToken":   {fault.AccessDenied, "check the Secret's AWS_SESSION_TOKEN"},
	"InvalidTokenId": {fault.AccessDenied, "check the Secret's AWS_SESSION_TOKEN"},
	"InvalidObjectState": {fault.AccessDenied,
		"the object is archived: restore it with aws s3api restore-object, or leave it out of a directory with exclude"},
	"RequestTimeTooSkewed": {fault.SourceUnavailable, "correct the clock of the node or of the server"},
	"RequestTimeout":       {fault.SourceUnavailable, "check the network between the node and the server"},

	"PermanentRedirect":                  {fault.InvalidSpec, regionRemedy},
	"IllegalLocationConstraintException": {fault.InvalidSpec, regionRemedy},
	"InvalidRegion":                      {fault.InvalidSpec, regionRemedy},
	"InvalidRegionName":                  {fault.InvalidSpec, regionRemedy},
}

const regionRemedy = "set the Secret's AWS_REGION, and its AWS_ENDPOINT_URL if it has one, to the bucket's region"

// explain reads the failed response to a request to target for key, or for a listing if key is empty.
func (c *client) explain(resp *http.Response, target *url.URL, key string) error {
	var body struct{ Code, Message, Region string }
	var text io.Reader = resp.Body
	if isGzip(resp.Header) { // Some requests accept that.
		if inflated, err := gzip.NewReader(text); err == nil {
			text = inflated
		}
	}
	_ = xml.NewDecoder(io.LimitReader(text, 64<<10)).Decode(&body) // A proxy's page leaves just the status to go by.
	general := source.StatusFault(resp)
	response := &responseError{cause: general, status: resp.StatusCode}
	region := cmp.Or(resp.Header.Get("X-Amz-Bucket-Region"), body.Region)
	if expected := expectedRegion.FindStringSubmatch(body.Message); expected != nil {
		region = expected[1]
	}
	if regionName.MatchString(region) {
		response.region = region
	}
	if errorCode.MatchString(body.Code) {
		response.code = body.Code
	}

	host, subject := resp.Request.URL.Host, fmt.Sprintf("the bucket %q", c.bucket)
	if key != "" {
		subject = fmt.Sprintf("%.300q in %s", key, subject)
	}
	known, isKnown := adviceByCode[response.code]
	switch message := c.redact(body.Message); {
	case general.Reason == fault.AccessDenied && c.AccessKey != "" && !source.SameOrigin(target, resp.Request.URL):
		response.cause = fault.New(fault.AccessDenied,
			"%s redirected the request for %s to %s, and credentials do not follow a redirect: "+
				"name that server in the Secret's AWS_ENDPOINT_URL, and the bucket's region in AWS_REGION",
			target.Host, subject, host)
	case isKnown:
		response.cause = fault.New(known.reason, "%s answered %s for %s%s: %s",
			host, response.code, subject, detail(response, resp), known.remedy)
	case response.code == "AccessDenied" && isBareDenial(message):
		response.cause = fault.New(fault.AccessDenied, "%s answered AccessDenied for %s: %s",
			host, subject, c.accessRemedy(key))
	case response.code != "":
		said := fmt.Sprintf("%s answered %d %s for %s", host, resp.StatusCode, response.code, subject)
		if message != "" {
			said += fmt.Sprintf(": %.400q", message)
		}
		if general.Reason == fault.AccessDenied && c.AccessKey == "" {
			said += "; " + c.accessRemedy(key)
		}
		response.cause = fault.New(general.Reason, "%s", said)
		response.cause.RetryAfter = general.RetryAfter
	case general.Reason == fault.AccessDenied, general.Reason == fault.InvalidSpec:
		response.cause = fault.New(general.Reason, "%s answered %d %s for %s, with no S3 error in the body: "+
			"check that the Secret's AWS_ENDPOINT_URL names the S3 API, and the log of any proxy before it",
			host, resp.StatusCode, http.StatusText(resp.StatusCode), subject)
	}
	return response
}

// detail is what the response adds to a known error code, in parentheses.
func detail(response *responseError, resp *http.Response) string {
	if adviceByCode[response.code].remedy == regionRemedy && response.region != "" {
		return " (it is in " + response.region + ")"
	}
	if now, err := http.ParseTime(resp.Header.Get("Date")); err == nil && response.code == "RequestTimeTooSkewed" {
		if skew := time.Until(now).Round(time.Minute); skew > 0 {
			return fmt.Sprintf(" (its clock is %s ahead of the node's)", skew)
		} else if skew < 0 {
			return fmt.Sprintf(" (its clock is %s behind the node's)", -skew)
		}
	}
	return ""
}

// isBareDenial reports whether a message says no more than its code. AWS may name the missing permission instead.
func isBareDenial(message string) bool {
	return message == "" || strings.EqualFold(strings.TrimSuffix(message, "."), "Access Denied")
}

// redact removes credentials from a server's message.
func (c *client) redact(message string) string {
	for _, credential := range []string{c.Token, c.SecretKey, c.AccessKey} {
		if credential != "" {
			message = strings.NewReplacer(credential, "...", url.QueryEscape(credential), "...").Replace(message)
		}
	}
	return strings.TrimSpace(signedParts.ReplaceAllString(message, "$1=..."))
}

func (c *client) accessRemedy(key string) string {
	switch {
	case c.AccessKey == "" && len(c.unknownKeys) > 0:
		return "the request was anonymous, as the Secret's keys " + joinKeys(c.unknownKeys) +
			" are not read: put the credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
	case c.AccessKey == "":
		return "check the URI, or give the item a secretRef with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, " +
			"as the request was anonymous"
	case key == "":
		return "allow these keys s3:ListBucket, which a directory needs"
	}
	return "allow these keys s3:GetObject, and check the URI, " +
		"as a missing object gets this answer too without s3:ListBucket"
}
