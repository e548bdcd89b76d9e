package source

import (
	"regexp"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/text"
)

// maxServerWords leaves room in an event for the item and the remedy.
const maxServerWords = 300

// queryInWords matches a URL's query, which may hold a signature.
var queryInWords = regexp.MustCompile(`\?[^\s"]+`)

// WithServerWords adds the server's own explanation to a fault, if it gave one. A server may echo a request,
// so the credentials that it was sent, and the query of any URL, are taken out.
func WithServerWords(failure *fault.Error, words string, credentials ...string) *fault.Error {
	for _, credential := range credentials {
		if credential != "" {
			words = strings.ReplaceAll(words, credential, "***")
		}
	}
	words = strings.Join(strings.Fields(queryInWords.ReplaceAllString(words, "")), " ")
	if words == "" {
		return failure
	}
	quoted := fault.New(failure.Reason, "%w (the server said %q)", failure, text.Clip(words, maxServerWords))
	quoted.RetryAfter = failure.RetryAfter
	return quoted
}
