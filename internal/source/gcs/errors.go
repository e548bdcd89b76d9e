package gcs

import (
	"cmp"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// explain reads the failed response to a request for key, or for a listing if key is empty.
func (b *bucket) explain(resp *http.Response, key, token string) error {
	general, said := source.StatusFault(resp), messageOf(resp)
	subject, permission := fmt.Sprintf("the bucket %q", b.Bucket), "storage.objects.list"
	if key != "" {
		subject, permission = fmt.Sprintf("%.300q in %s", key, subject), "storage.objects.get"
	}
	var remedy string
	reason := fault.AccessDenied
	switch status, lower := resp.StatusCode, strings.ToLower(said); {
	case status == http.StatusNotFound:
		reason, remedy = fault.NotFound, "check the URI, letter case included"
	case status == http.StatusBadRequest && strings.Contains(lower, "requester pays"):
		remedy = "to accept the charges, put the project that pays in the Secret's " + BillingKey
	case status == http.StatusBadRequest && strings.Contains(lower, "customer-supplied"):
		remedy = "customer-supplied keys are not supported, so encrypt the object with a key in Cloud KMS"
	case status == http.StatusPreconditionFailed: // We send no precondition, so this does not mean that anything changed.
		remedy = "check the bucket's settings; a federated identity needs uniform bucket-level access"
	case general.Reason != fault.AccessDenied:
		return source.WithServerMessage(general, said, token)
	case b.tokens == nil:
		remedy = "check the URI, or give the item a serviceAccountName or a secretRef with a JSON key, as the request was anonymous"
	case status == http.StatusUnauthorized:
		remedy = "the access token has expired or is not valid, so renew it"
	default:
		remedy = "grant " + permission + ", which roles/storage.objectViewer has"
	}
	failure := fault.New(reason, "%s answered %d %s for %s: %s",
		resp.Request.URL.Host, resp.StatusCode, http.StatusText(resp.StatusCode), subject, remedy)
	return source.WithServerMessage(failure, said, token)
}

// messageOf returns the explanation in a failed response. A download's is plain text, and any other is JSON.
func messageOf(resp *http.Response) string {
	var body io.Reader = resp.Body
	if strings.EqualFold(resp.Header.Get("Content-Encoding"), "gzip") {
		inflated, err := gzip.NewReader(body)
		if err != nil {
			return ""
		}
		body = inflated
	}
	text, _ := io.ReadAll(io.LimitReader(body, 8<<10)) // The status alone will do.
	var answer struct{ Error struct{ Message string } }
	if json.Unmarshal(text, &answer) != nil && !strings.HasPrefix(http.DetectContentType(text), "text/plain") {
		return ""
	}
	return cmp.Or(answer.Error.Message, string(text))
}
