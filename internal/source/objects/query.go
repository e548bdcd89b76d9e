package objects

import (
	"maps"
	"net/url"
	"strings"
)

// EncodeQuery deletes the parameters that are empty, and encodes the others. A space becomes %20, since not every
// server reads a plus as one.
func EncodeQuery(query url.Values) string {
	maps.DeleteFunc(query, func(_ string, values []string) bool { return values[0] == "" })
	return strings.ReplaceAll(query.Encode(), "+", "%20")
}
