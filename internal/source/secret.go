package source

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/jobcache/jobcache/internal/fault"
)

// Secret is the data of a Kubernetes Secret. Read it with its methods, which allow for how users spell and save things.
type Secret map[string][]byte

// Bytes returns the first of keys that has a value, as it is stored. If none has, a key that differs only in letter
// case or punctuation will do: aws-region for AWS_REGION.
func (s Secret) Bytes(keys ...string) []byte {
	for _, key := range keys {
		if trimSaved(s[key]) != "" {
			return s[key]
		}
	}
	present := slices.Sorted(maps.Keys(s))
	for _, key := range keys {
		for _, other := range present {
			if SameKey(key, other) && trimSaved(s[other]) != "" {
				return s[other]
			}
		}
	}
	return nil
}

// Text is Bytes as text, without what editors and shells leave around it.
func (s Secret) Text(keys ...string) string { return trimSaved(s.Bytes(keys...)) }

// Lines is Text line by line, each trimmed. Blank lines stay, so that a message can give a line's number.
func (s Secret) Lines(key string) []string {
	lines := strings.Split(decodeSaved(s.Bytes(key)), "\n")
	for i, line := range lines {
		// Files that were joined each bring their own mark.
		lines[i] = strings.TrimSpace(strings.TrimPrefix(line, "\ufeff"))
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

var keyPunctuation = strings.NewReplacer("_", "", "-", "", ".", "")

// SameKey reports whether two keys of a Secret differ only in letter case or punctuation.
func SameKey(a, b string) bool {
	return strings.EqualFold(keyPunctuation.Replace(a), keyPunctuation.Replace(b))
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

func trimSaved(saved []byte) string { return strings.TrimSpace(decodeSaved(saved)) }

// decodeSaved decodes what a byte order mark announces. Bytes with no mark stay as they are, because a server
// compares a password's bytes.
func decodeSaved(saved []byte) string {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), saved) // Bad UTF-16 is replaced, not refused.
	return lineEnds.Replace(string(text))
}

var pemBoundary = regexp.MustCompile(`-----(BEGIN|END) [A-Z0-9 ]+-----`)

// pemText gives each BEGIN and END of a CA bundle a line of its own. Go would silently skip a certificate
// that was indented, or joined to another with no line break or with its own byte order mark.
func pemText(saved []byte) string {
	return pemBoundary.ReplaceAllString(trimSaved(saved), "\n$0\n")
}
