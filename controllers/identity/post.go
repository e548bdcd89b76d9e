package identity

import (
	"context"
	"io"
	"net/http"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/oauth"
)

const maxResponseBytes = 1 << 20

// call is a POST to one of a cloud's credential services.
type call struct {
	url, contentType, body string
	// bearer, if set, is the access token that authorizes it.
	bearer string
	// sign, if set, completes the request.
	sign func(*http.Request) *http.Request
	// unmarshal decodes the service's responses.
	unmarshal func([]byte, any) error
	// credentials are what a message must not repeat, beside bearer.
	credentials []string
}

// serviceError has the fields in which AWS, Google and Azure explain a refusal, in XML or JSON.
type serviceError struct {
	Type string `json:"__type"`
	explanation
	Error  explanation
	Errors []explanation
}

type explanation struct {
	Code            string `json:"-"` // In JSON it is a number or a word, and adds nothing.
	Status, Message string
}

func (e serviceError) String() string {
	parts := []string{e.Type}
	for _, one := range append(e.Errors, e.explanation, e.Error) {
		message, _, _ := strings.Cut(one.Message, "\n") // Azure's later lines have the request's id and time.
		parts = append(parts, one.Code, one.Status, message)
	}
	return strings.Join(parts, " ")
}

// passingErrors are AWS's words for trouble that ends by itself, which it sends with the status 400.
var passingErrors = []string{"Throttling", "RequestLimitExceeded", "IDPCommunicationError", "retrieve verification key"}

// post makes a call, and decodes its response.
func (e *Exchanger) post(ctx context.Context, c call, into any) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url, strings.NewReader(c.body))
	if err != nil {
		return source.TransportFault(err)
	}
	req.Header = http.Header{"Content-Type": {c.contentType}, "User-Agent": {"jobcache"}}
	if c.bearer != "" {
		req.Header.Set("Authorization", "Bearer "+c.bearer)
	}
	if c.sign != nil {
		req = c.sign(req)
	}
	resp, err := e.http.Do(req)
	if err != nil {
		return source.TransportFault(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxResponseBytes))
	if err != nil {
		return source.TransportFault(err)
	}
	if resp.StatusCode == http.StatusOK {
		if c.unmarshal(body, into) != nil {
			return noCredential(c.url)
		}
		return nil
	}
	var explained serviceError
	_ = c.unmarshal(body, &explained) // The status alone will do.
	said := explained.String()
	failure := oauth.Refusal(resp, said, append(c.credentials, c.bearer)...)
	for _, code := range passingErrors {
		if strings.Contains(said, code) {
			failure.Reason = fault.SourceUnavailable
		}
	}
	return failure
}

// probe returns the status of a GET, which shows whether a store accepts a narrowed credential. bearer may be empty.
func (e *Exchanger) probe(ctx context.Context, url, bearer string) (status int, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, source.TransportFault(err)
	}
	if bearer != "" {
		req.Header.Set("Authorization", "Bearer "+bearer)
	}
	resp, err := e.http.Do(req)
	if err != nil {
		return 0, source.TransportFault(err)
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode >= http.StatusInternalServerError {
		return 0, source.StatusFault(resp)
	}
	return resp.StatusCode, nil
}

func noCredential(endpoint string) error {
	return fault.New(fault.SourceUnavailable,
		"%s answered with no credential: check the endpoints in the chart's workloadIdentity, and any proxy", endpoint)
}
