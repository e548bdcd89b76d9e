package generic

import (
	"regexp"
	"strings"
)

var (
	// moreOfAQuery finds a parameter. An = alone may be in a path, such as dt=2024/part.
	moreOfAQuery = regexp.MustCompile(`^[^#?]*&[\w.-]+=`)
	// bothProtocols ends a signed URL of Azure's whose last parameter has the comma.
	bothProtocols = regexp.MustCompile(`[?&]spr=https,http(#[^,]*)?$`)
)

// splitList splits at commas, but not at those within a URI's query: the rest of a signature must not become a path, which is shown and stored.
func splitList(list string) (elements []string) {
	for parts := strings.Split(list, ","); len(parts) > 0; {
		taken := 1
		if hasScheme(strings.TrimSpace(parts[0])) && strings.Contains(parts[0], "?") {
			for i := 1; i < len(parts) && !strings.Contains(parts[i-1], "#") && !hasScheme(strings.TrimSpace(parts[i])); i++ {
				if moreOfAQuery.MatchString(parts[i]) || bothProtocols.MatchString(parts[i-1]+","+parts[i]) {
					taken = i + 1
				}
			}
		}
		elements, parts = append(elements, strings.Join(parts[:taken], ",")), parts[taken:]
	}
	return elements
}
