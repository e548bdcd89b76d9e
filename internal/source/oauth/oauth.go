// Package oauth gets access tokens from OAuth 2 servers, and explains their refusals.
package oauth

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	timeout = 10 * time.Second
	// margin is how long before its end a token is replaced.
	margin = time.Minute
)

// Client returns a client for requests whose body holds a credential. It follows no redirect, which would send that on.
func Client(transport http.RoundTripper) *http.Client {
	return &http.Client{
		Transport: transport, Timeout: timeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// Context makes package oauth2 send its requests with a client.
func Context(ctx context.Context, client *http.Client) context.Context {
	return context.WithValue(ctx, oauth2.HTTPClient, client)
}

// credentialFields are those of a token request that a message must not repeat.
var credentialFields = []string{"client_secret", "client_assertion", "subject_token", "refresh_token"}

// Request posts a form to a token endpoint. The grant_type is client_credentials, unless the form has another.
func Request(ctx context.Context, client *http.Client, endpoint string, form url.Values) (*oauth2.Token, error) {
	config := clientcredentials.Config{TokenURL: endpoint, EndpointParams: form, AuthStyle: oauth2.AuthStyleInParams}
	token, err := config.Token(Context(ctx, client))
	var credentials []string
	for _, field := range credentialFields {
		credentials = append(credentials, form.Get(field))
	}
	return token, Explain(err, credentials...)
}

// requestDetails matches what Entra adds to each message. It would make every failure look like a new one.
var requestDetails = regexp.MustCompile(`(?s)\s*Trace ID:.*`)

// Explain turns an error of package oauth2 into a fault. It returns nil for nil.
func Explain(err error, credentials ...string) error {
	refusal, ok := errors.AsType[*oauth2.RetrieveError](err)
	if !ok {
		return source.TransportFault(err)
	}
	said := refusal.ErrorCode + " " + refusal.ErrorDescription
	if refusal.ErrorCode == "" && strings.Contains(refusal.Response.Header.Get("Content-Type"), "json") {
		said = string(refusal.Body)
	}
	return Refusal(refusal.Response, requestDetails.ReplaceAllString(said, ""), credentials...)
}

// Refusal explains a failed response of a server that gives out credentials. said is the server's own explanation.
func Refusal(resp *http.Response, said string, credentials ...string) *fault.Error {
	general := source.StatusFault(resp)
	reason := fault.AccessDenied // Such servers refuse with 400 or 404 as often as with 403.
	if general.Reason == fault.SourceUnavailable {
		reason = general.Reason
	}
	failure := fault.New(reason, "%s answered %d %s", resp.Request.URL.Host, resp.StatusCode, http.StatusText(resp.StatusCode))
	failure.RetryAfter = general.RetryAfter
	return source.WithServerMessage(failure, said, credentials...)
}

// Tokens gives a source's requests their access token. A nil Tokens gives none. It is safe for concurrent use.
type Tokens struct {
	// Fetch gets a new token.
	Fetch func(context.Context) (*oauth2.Token, error)

	mu    sync.Mutex
	token *oauth2.Token
	// err is the last failure, which the requests that waited for it share.
	err     error
	fetched time.Time
}

// Static returns Tokens that always give one token.
func Static(token string) *Tokens { return &Tokens{token: &oauth2.Token{AccessToken: token}} }

// Authorize sets a request's Authorization header, and returns the token in it.
func (t *Tokens) Authorize(req *http.Request) (string, error) {
	if t == nil {
		return "", nil
	}
	asked := time.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	expiring := t.token == nil || !t.token.Expiry.IsZero() && time.Until(t.token.Expiry) < margin
	if expiring && t.fetched.Before(asked) {
		// Other requests wait for the result, so it must not depend on this one's context.
		t.token, t.err = t.Fetch(context.WithoutCancel(req.Context()))
		t.fetched = time.Now()
	}
	if t.err != nil {
		return "", t.err
	}
	req.Header.Set("Authorization", "Bearer "+t.token.AccessToken)
	return t.token.AccessToken, nil
}
