package generic

import (
	"regexp"
	"strings"
)

var (
	// moreOfAQuery matches text that continues a URI's query. It needs an &, because a path can have an = too, as in
	// dt=2024/part.
	moreOfAQuery = regexp.MustCompile(`^[^#?]*&[\w.-]+=`)
	// bothProtocols matches the end of an Azure signed URL whose last parameter is spr=https,http.
	bothProtocols = regexp.MustCompile(`[?&]spr=https,http(#[^,]*)?$`)
)

// splitList splits a list at commas, except those inside a URI's query. Otherwise the rest of a signature would be
// taken for a path, and so be shown and stored.
func splitList(list string) (elements []string) {
	for parts := strings.Split(list, ","); len(parts) > 0; {
		taken := 1
		if hasScheme(strings.TrimSpace(parts[0])) && strings.Contains(parts[0], "?") {
			for i := 1; i < len(parts); i++ {
				if strings.Contains(parts[i-1], "#") || hasScheme(strings.TrimSpace(parts[i])) {
					break
				}
				if moreOfAQuery.MatchString(parts[i]) || bothProtocols.MatchString(parts[i-1]+","+parts[i]) {
					taken = i + 1
				}
			}
		}
		elements = append(elements, strings.Join(parts[:taken], ","))
		parts = parts[taken:]
	}
	return elements
}
