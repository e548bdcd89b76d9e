package source

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
)

// StatusFault explains a response whose status is not the one wanted. It neither reads nor closes the body.
func StatusFault(resp *http.Response) *fault.Error {
	reason, remedy := fault.SourceUnavailable, "check the server, or wait for it to recover"
	switch code := resp.StatusCode; {
	case code == http.StatusUnauthorized, code == http.StatusForbidden, code == http.StatusUnavailableForLegalReasons:
		reason, remedy = fault.AccessDenied,
			"check the credentials in the item's secretRef, or whether the URI's signature has expired"
	case code == http.StatusProxyAuthRequired:
		remedy = "check the credentials in the chart's sources.proxy"
	case code == http.StatusNotFound, code == http.StatusGone:
		reason, remedy = fault.NotFound, "check the URI"
	case code == http.StatusPreconditionFailed, code == http.StatusRequestedRangeNotSatisfiable:
		reason, remedy = fault.SourceChanged, changedRemedy
	case code == http.StatusTooManyRequests:
		remedy = "wait, or raise the source's rate limit"
	case code == http.StatusRequestTimeout, code == http.StatusTooEarly:
	case code >= 400 && code < 500:
		reason, remedy = fault.InvalidSpec, "check the URI and the item's Secret"
	}
	server := "the server"
	if resp.Request != nil {
		server = resp.Request.URL.Host
	}
	// resp.Status is the server's own text, and could echo the request.
	status := strings.TrimSpace(strconv.Itoa(resp.StatusCode) + " " + http.StatusText(resp.StatusCode))
	err := fault.New(reason, "%s answered %s: %s", server, status, remedy)
	if reason == fault.SourceUnavailable {
		err.RetryAfter = retryAfter(resp.Header)
	}
	return err
}

func retryAfter(header http.Header) time.Duration {
	value := header.Get("Retry-After")
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	until, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	now, err := http.ParseTime(header.Get("Date")) // The server's clock may differ from ours.
	if err != nil {
		now = time.Now()
	}
	return max(until.Sub(now), 0)
}

// TransportFault explains an error from sending a request or reading its body, without repeating any
// URL's query or user info. A fault within err, such as the guard's, keeps its reason, and a
// cancellation stays context.Canceled.
func TransportFault(err error) error {
	if err == nil {
		return nil
	}
	if known, ok := errors.AsType[*fault.Error](err); ok {
		return known
	}
	if errors.Is(err, context.Canceled) {
		return context.Canceled
	}
	server := "the source"
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err
		if target, parseErr := url.Parse(failed.URL); parseErr == nil && target.Host != "" {
			server = target.Host
		}
	}
	if errors.Is(err, io.EOF) {
		err = errors.New("the connection was closed") // No caller may take this for the end of the data.
	}
	if failed := tlsFault(server, err); failed != nil {
		return failed
	}
	return fault.New(fault.SourceUnavailable,
		"cannot read from %s (%w): check the address, and that the server is up", server, redactedError{err})
}

// urlSecrets matches a query, up to the end of the quotation that it is in, and user info.
var urlSecrets = regexp.MustCompile(`\?(?:\\.|[^"\\])*|(//)[^/"]*@`)

// redactedError hides the URLs that net/http quotes, such as a malformed Location.
type redactedError struct{ cause error }

func (s redactedError) Error() string { return urlSecrets.ReplaceAllString(s.cause.Error(), "$1") }

func (s redactedError) Unwrap() error { return s.cause }

const changedRemedy = "start a new job to use what is there now"

// Changed is the fault.SourceChanged of a blob that is no longer as pinned. The arguments say how it differs.
func Changed(format string, args ...any) *fault.Error {
	return fault.New(fault.SourceChanged, "the source has changed since it was pinned ("+format+"): "+changedRemedy, args...)
}

// GoneIsChanged is for errors of Open, where a missing blob did exist when it was pinned.
// It turns fault.NotFound into fault.SourceChanged, and leaves other errors alone.
func GoneIsChanged(err error) error {
	if fault.ReasonOf(err) == fault.NotFound {
		return Changed("it is no longer there")
	}
	return err
}
