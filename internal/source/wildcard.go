package source

import (
	"fmt"
	"regexp"
	"strings"
)

var wildcard = regexp.MustCompile(`[*?]|\[[^/]+\]|\{[^/]*,[^/]*\}`)

// WildcardAdvice says how to get what a shell pattern in a path was meant to name. It is empty if there is none.
// A name may really hold such characters, so it is only for a path that was not found.
func WildcardAdvice(path string) string {
	at := wildcard.FindStringIndex(path)
	if at == nil {
		return ""
	}
	start := strings.LastIndex(path[:at[0]], "/") + 1
	dir, pattern := path[:start], "/"+path[start:]
	end := "its host"
	if strings.Trim(dir, "/") != "" {
		end = fmt.Sprintf("%.200q", dir)
	}
	if strings.Contains(pattern, "{") {
		return "a URI takes no {a,b}: end the URI at " + end + ", and give include one pattern for each alternative"
	}
	return fmt.Sprintf("a URI takes no wildcard: end the URI at %s, and add include: [%.200q]", end, pattern)
}
