package source

import (
	"cmp"
	"strconv"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
)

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

// Flag returns a key's truth value, or unset if it has none.
func (s Secret) Flag(key string, unset bool) (bool, error) {
	value, err := strconv.ParseBool(cmp.Or(s.Text(key), strconv.FormatBool(unset)))
	if err != nil {
		return false, fault.New(fault.InvalidSpec, "the Secret's %s is neither true nor false: correct it", key)
	}
	return value, nil
}

// trimSaved drops white space, and the byte order mark that Windows puts first.
func trimSaved(text []byte) string {
	return strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff"))
}
