package source

import "strings"

// Secret is the data of a Kubernetes Secret.
type Secret map[string][]byte

// Text returns the first of keys that has a value, without what editors and echo leave around it.
func (s Secret) Text(keys ...string) string {
	for _, key := range keys {
		if value := trimSaved(s[key]); value != "" {
			return value
		}
	}
	return ""
}

// trimSaved drops white space, and the byte order mark that Windows puts first.
func trimSaved(text []byte) string {
	return strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff"))
}
