package hf

import (
	"net/http"
	"regexp"
	"strconv"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// spentLimit reads the seconds to wait from a RateLimit header with no requests left.
var spentLimit = regexp.MustCompile(`;\s*r=0\s*;\s*t=(\d{1,6})`)

// explain turns a failed response into a fault. X-Error-Message is never shown, as a mirror could echo the token in it.
func (r *repository) explain(resp *http.Response) *fault.Error {
	general, status, code := source.StatusFault(resp), resp.StatusCode, resp.Header.Get("X-Error-Code")
	switch {
	case status == http.StatusTooManyRequests:
		remedy := "wait, or use a token with a higher limit"
		if r.token == "" {
			remedy = "wait, or give the item a secretRef with HF_TOKEN, as anonymous requests share their address's limit"
		}
		limited := fault.New(fault.SourceUnavailable, "the rate limit of %s is used up: %s", resp.Request.URL.Host, remedy)
		limited.RetryAfter = general.RetryAfter
		if match := spentLimit.FindStringSubmatch(resp.Header.Get("RateLimit")); match != nil {
			seconds, _ := strconv.Atoi(match[1])
			limited.RetryAfter = time.Duration(seconds) * time.Second
		}
		return limited
	case !source.SameOrigin(resp.Request.URL, r.endpoint):
		return general
	case code == "GatedRepo" && r.token == "":
		return fault.New(fault.AccessDenied, "%s is gated: accept its terms on the Hub, and give the item a secretRef with that account's HF_TOKEN", r.repo)
	case code == "GatedRepo" && status != http.StatusUnauthorized:
		return fault.New(fault.AccessDenied, "%s is gated, and the Secret's HF_TOKEN has no access: accept its terms on the Hub, and let the token read gated repositories", r.repo)
	case status == http.StatusUnauthorized && r.token != "":
		return fault.New(fault.AccessDenied, "%s refused the Secret's HF_TOKEN: check that it is whole, and has not expired", r.endpoint.Host)
	case status == http.StatusUnauthorized, code == "RepoNotFound":
		// The Hub hides which of the two it is.
		return fault.New(fault.NotFound, "%s is not among the %s at %s, or is private: check the URI (a dataset's starts with hf://datasets/), or use a Secret whose HF_TOKEN may read it", r.repo, r.kind, r.endpoint.Host)
	case code == "RevisionNotFound":
		return fault.New(fault.NotFound, "%s has no revision %.100q: name a branch, a tag or a commit, with any / written as %%2F", r.repo, r.revision)
	case code == "EntryNotFound":
		return fault.New(fault.NotFound, "%s has no %.300q at %.100q: check the path, letter case included, and leave the last / off a single file", r.repo, r.path, r.revision)
	}
	return general
}
