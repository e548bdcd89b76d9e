package hf

import (
	"net/http"
	"regexp"
	"strconv"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// usedUpLimit reads the seconds to wait from a RateLimit header that has no requests left.
var usedUpLimit = regexp.MustCompile(`;\s*r=0\s*;\s*t=(\d{1,6})`)

// explain turns a failed response into a fault, with the Hub's own explanation.
func (r *repository) explain(resp *http.Response) *fault.Error {
	failure, status := source.StatusFault(resp), resp.StatusCode
	if status == http.StatusTooManyRequests {
		failure = r.rateLimited(resp, failure.RetryAfter)
	}
	if source.SameOrigin(resp.Request.URL, r.endpoint) {
		return source.WithServerMessage(r.hubFault(resp, failure), resp.Header.Get("X-Error-Message"), r.token)
	}
	// The CDN never sees the token, so the Secret is not the cause.
	if failure.Reason == fault.AccessDenied || failure.Reason == fault.InvalidSpec {
		return fault.New(failure.Reason, "%s, to which %s redirects, answered %d %s: check that any proxy or firewall lets that host through",
			resp.Request.URL.Host, r.endpoint.Host, status, http.StatusText(status))
	}
	return failure
}

func (r *repository) rateLimited(resp *http.Response, retryAfter time.Duration) *fault.Error {
	remedy := "wait, or use a token with a higher limit"
	if r.token == "" {
		remedy = "wait, or give the item a secretRef with HF_TOKEN, as anonymous requests share their address's limit"
	}
	limited := fault.New(fault.SourceUnavailable, "the rate limit of %s is used up: %s", resp.Request.URL.Host, remedy)
	limited.RetryAfter = retryAfter
	if match := usedUpLimit.FindStringSubmatch(resp.Header.Get("RateLimit")); match != nil {
		seconds, _ := strconv.Atoi(match[1]) // The pattern admits only a few digits.
		limited.RetryAfter = time.Duration(seconds) * time.Second
	}
	return limited
}

// hubFault explains what the Hub itself answered. It returns general where the Hub's answer has no special meaning.
func (r *repository) hubFault(resp *http.Response, general *fault.Error) *fault.Error {
	switch status, code, host := resp.StatusCode, resp.Header.Get("X-Error-Code"), r.endpoint.Host; {
	case code == "GatedRepo" && r.token == "":
		return fault.New(fault.AccessDenied,
			"%s is gated: accept its terms on the Hub, and give the item a secretRef with that account's HF_TOKEN", r.repo)
	case code == "GatedRepo" && status != http.StatusUnauthorized:
		return fault.New(fault.AccessDenied,
			"%s is gated, and the Secret's HF_TOKEN has no access: accept its terms on the Hub, and let the token read gated repositories", r.repo)
	case status == http.StatusUnauthorized && r.token != "":
		return fault.New(fault.AccessDenied, "%s refused the Secret's HF_TOKEN: check that it is whole, and has not expired", host)
	case status == http.StatusUnauthorized, code == "RepoNotFound": // The Hub hides which of the two causes it is.
		return fault.New(fault.NotFound, "%s is not among the %s at %s, or is private: "+
			"check the URI (a dataset's starts with hf://datasets/), or use a Secret whose HF_TOKEN may read it", r.repo, r.kind, host)
	case code == "RevisionNotFound":
		return fault.New(fault.NotFound, "%s has no revision %.100q: name a branch, a tag or a commit, with any / written as %%2F", r.repo, r.revision)
	case code == "EntryNotFound":
		return fault.New(fault.NotFound,
			"%s has no %.300q at %.100q: check the path, letter case included, and leave the last / off a single file", r.repo, r.path, r.revision)
	case status == http.StatusForbidden:
		return fault.New(fault.AccessDenied, "%s answered 403 Forbidden for %s: open its page on the Hub, and check any token's permissions", host, r.repo)
	case status == http.StatusNotFound:
		return fault.New(fault.NotFound, "%s answered 404 Not Found for %s: check the URI, and any HF_ENDPOINT in the Secret", host, r.repo)
	}
	return general
}

// notHub is for a successful answer that the Hub would not give.
func (r *repository) notHub(what string) error {
	return fault.New(fault.SourceUnavailable,
		"%s answered with %s, unlike the Hub: check any HF_ENDPOINT in the Secret, and any proxy on the way", r.endpoint.Host, what)
}
