package source

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/text"
	"golang.org/x/net/http/httpguts"
)

// Secret is the data of a Kubernetes Secret. Read it with its methods, which allow for how users spell and save things.
type Secret map[string][]byte

// Bytes returns the first of keys that has a value, as it is stored. If none has, a key that differs only in letter
// case or punctuation will do: aws-region for AWS_REGION.
func (s Secret) Bytes(keys ...string) []byte {
	for _, key := range keys {
		if cleanText(s[key]) != "" {
			return s[key]
		}
	}
	present := slices.Sorted(maps.Keys(s))
	for _, key := range keys {
		for _, other := range present {
			if SameKey(key, other) && cleanText(s[other]) != "" {
				return s[other]
			}
		}
	}
	return nil
}

// Text is Bytes as text, without what editors and shells leave around it.
func (s Secret) Text(keys ...string) string { return cleanText(s.Bytes(keys...)) }

// Lines is Text line by line, each trimmed. Blank lines stay, so that a message can give a line's number.
func (s Secret) Lines(key string) []string {
	lines := strings.Split(lineEnds.Replace(text.Decode(s.Bytes(key))), "\n")
	for i, line := range lines {
		lines[i] = cleanText([]byte(line)) // A line may be the first of another file, joined on with cat.
	}
	return lines
}

// Flag returns a key's truth value, or unset if it has none.
func (s Secret) Flag(key string, unset bool) (bool, error) {
	switch strings.ToLower(s.Text(key)) {
	case "":
		return unset, nil
	case "true", "t", "1", "yes", "on":
		return true, nil
	case "false", "f", "0", "no", "off":
		return false, nil
	}
	return false, fault.New(fault.InvalidSpec, "the Secret's %s is neither true nor false: correct it", key)
}

// HeaderValue is Text for a value that is sent in a header.
func (s Secret) HeaderValue(keys ...string) (string, error) {
	value := s.Text(keys...)
	if !httpguts.ValidHeaderFieldValue(value) {
		return "", fault.New(fault.InvalidSpec,
			"the Secret's %s holds a line break or another control character: write it on one line", keys[0])
	}
	return value, nil
}

// KeyList names the keys, for a message.
func (s Secret) KeyList() string {
	if len(s) == 0 {
		return "no keys"
	}
	keys := slices.Sorted(maps.Keys(s))
	for i, key := range keys {
		if s.Text(key) == "" {
			keys[i] += " (empty)"
		}
	}
	return text.Clip(strings.Join(keys, ", "), 300)
}

var keyPunctuation = strings.NewReplacer("_", "", "-", "", ".", "")

// SameKey reports whether two keys of a Secret differ only in letter case or punctuation.
func SameKey(a, b string) bool {
	return strings.EqualFold(keyPunctuation.Replace(a), keyPunctuation.Replace(b))
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// cleanText decodes a value, gives it Unix line ends, and trims it.
func cleanText(value []byte) string { return strings.TrimSpace(lineEnds.Replace(text.Decode(value))) }

var pemBoundary = regexp.MustCompile(`-----(BEGIN|END) [A-Z0-9 ]+-----`)

// pemText gives each BEGIN and END of a CA bundle a line of its own. Go would silently skip a certificate
// that was indented, or joined to another with no line break or with its own byte order mark.
func pemText(saved []byte) string {
	return pemBoundary.ReplaceAllString(cleanText(saved), "\n$0\n")
}
