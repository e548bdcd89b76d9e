package source

import (
	"regexp"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/text"
)

// maxServerMessage leaves room in an event for the item and the remedy.
const maxServerMessage = 300

// queryInMessage matches a URL's query, which may hold a signature.
var queryInMessage = regexp.MustCompile(`\?[^\s"]+`)

// WithServerMessage adds the server's own explanation to a fault, if it gave one. A server may echo a request,
// so the credentials that it was sent, and the query of any URL, are taken out.
func WithServerMessage(failure *fault.Error, message string, credentials ...string) *fault.Error {
	for _, credential := range credentials {
		if credential != "" {
			message = strings.ReplaceAll(message, credential, "***")
		}
	}
	message = strings.Join(strings.Fields(queryInMessage.ReplaceAllString(message, "")), " ")
	if message == "" {
		return failure
	}
	quoted := fault.New(failure.Reason, "%w (the server said %q)", failure, text.Clip(message, maxServerMessage))
	quoted.RetryAfter = failure.RetryAfter
	return quoted
}
