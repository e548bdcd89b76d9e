package oci

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"

	"oras.land/oras-go/v2/registry/remote/auth"
	"oras.land/oras-go/v2/registry/remote/errcode"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// maxErrorBytes is how much of a failed response is read for the registry's explanation.
const maxErrorBytes = 8 << 10

// explainError turns an error of the client, which also logs in, into a fault.
func (r *repository) explainError(err error) error {
	if refusal, ok := errors.AsType[*errcode.ErrorResponse](err); ok {
		return r.quote(r.tokenServerFault(refusal), messagesOf(refusal.Errors), "")
	}
	_, failedInTransport := errors.AsType[*url.Error](err)
	switch {
	case errors.Is(err, auth.ErrBasicCredentialNotFound):
		return r.denied()
	case errors.Is(err, http.ErrSchemeMismatch):
		return fault.New(fault.InvalidSpec,
			"%s speaks plain HTTP: if that is meant, give the item a Secret with %s set to true", r.ref.Registry, plainHTTPKey)
	case strings.Contains(err.Error(), "missing username or password"): // oras-go has no sentinel for it.
		return fault.New(fault.AccessDenied, "%s needs a username and a password: give the Secret both", r.ref.Registry)
	case failedInTransport || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded):
		return source.TransportFault(err)
	}
	// The registry named a token server that cannot be used, or that one answered with no token.
	failure := fault.New(fault.SourceUnavailable, "cannot get a token for %s: check the registry's token server", r.ref.Registry)
	return r.quote(failure, err.Error(), "")
}

func (r *repository) tokenServerFault(refusal *errcode.ErrorResponse) *fault.Error {
	switch refusal.StatusCode {
	case http.StatusUnauthorized, http.StatusForbidden:
		return r.denied()
	case http.StatusTooManyRequests:
		return r.rateLimited(refusal.URL.Host)
	}
	reason := fault.SourceUnavailable
	if refusal.StatusCode == http.StatusBadRequest { // This is how OAuth 2 refuses a login.
		reason = fault.AccessDenied
	}
	return fault.New(reason, "%s, the token server of %s, answered %d %s: check the repository's name, the Secret's login, and that server",
		refusal.URL.Host, r.ref.Registry, refusal.StatusCode, http.StatusText(refusal.StatusCode))
}

// explainResponse turns a failed response into a fault. asked is the URL before any redirect.
func (r *repository) explainResponse(resp *http.Response, asked *url.URL) error {
	failure, host := source.StatusFault(resp), resp.Request.URL.Host
	redirected := !source.SameOrigin(resp.Request.URL, asked)
	switch status := resp.StatusCode; {
	case status == http.StatusTooManyRequests:
		wait := failure.RetryAfter
		failure = r.rateLimited(host)
		failure.RetryAfter = wait
	case redirected && failure.Reason == fault.AccessDenied:
		failure = fault.New(fault.AccessDenied, "%s, to which %s redirects, answered %d %s: check that host's rules, and any proxy on the way",
			host, r.ref.Registry, status, http.StatusText(status))
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		failure = r.denied()
	case status == http.StatusPreconditionFailed: // We send no precondition, so this does not mean that anything changed.
		failure = fault.New(fault.AccessDenied, "%s refuses to serve %s (412 Precondition Failed): check the registry's policies for it",
			host, r.ref.Repository)
	case status == http.StatusNotFound && strings.HasSuffix(asked.Path, "/manifests/"+r.ref.Reference):
		failure = fault.New(fault.NotFound, "%s has no %s in %s: check the repository, and the tag or digest",
			r.ref.Registry, r.ref.Reference, r.ref.Repository)
	}
	if redirected { // A storage server's error may repeat the signature of its URL.
		return failure
	}
	_, token, _ := strings.Cut(resp.Request.Header.Get("Authorization"), " ")
	return r.quote(failure, wordsOf(resp), token)
}

func (r *repository) denied() *fault.Error {
	remedy := "check the Secret's login, and that it may pull"
	switch {
	case !r.hasSecret:
		remedy = "give the item a pull secret in secretRef"
	case r.credential == auth.EmptyCredential:
		remedy = "add a login for this registry to the Secret, which has none"
	}
	return fault.New(fault.AccessDenied, "%s denied access to %s: %s; check the name too, as many registries say this of a missing repository",
		r.ref.Registry, r.ref.Repository, remedy)
}

func (r *repository) rateLimited(host string) *fault.Error {
	remedy := "wait, or use a login with a higher limit"
	if r.credential == auth.EmptyCredential {
		remedy = "wait, or give the item a pull secret with a login for this registry"
	}
	return fault.New(fault.SourceUnavailable, "%s answered 429 Too Many Requests: %s", host, remedy)
}

// quote adds the server's words to a fault, without the login or the token that the request carried.
func (r *repository) quote(failure *fault.Error, words, token string) error {
	login := r.credential
	basic := base64.StdEncoding.EncodeToString([]byte(login.Username + ":" + login.Password))
	return source.WithServerMessage(failure, words, token, basic, login.Password, login.AccessToken, login.RefreshToken)
}

// wordsOf returns the explanation in a failed response: the messages of the registry API's errors, or plain text.
func wordsOf(resp *http.Response) string {
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxErrorBytes)) // The status alone will do.
	var answer struct{ Errors errcode.Errors }
	if json.Unmarshal(body, &answer) == nil && len(answer.Errors) > 0 {
		return messagesOf(answer.Errors)
	}
	if len(body) < maxErrorBytes && strings.HasPrefix(http.DetectContentType(body), "text/plain") {
		return string(body)
	}
	return ""
}

func messagesOf(errs errcode.Errors) string {
	var messages []string
	for _, err := range errs {
		messages = append(messages, strings.TrimSpace(err.Code+" "+err.Message))
	}
	return strings.Join(messages, "; ")
}
