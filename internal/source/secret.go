package source

import "strings"

// Secret is the data of a Kubernetes Secret.
type Secret map[string][]byte

// Text returns the first of keys that has a value, without the white space that editors and echo leave around it.
func (s Secret) Text(keys ...string) string {
	for _, key := range keys {
		if value := strings.TrimSpace(string(s[key])); value != "" {
			return value
		}
	}
	return ""
}
