package source

import (
	"crypto"
	_ "crypto/md5" // These register the hashes of digestAlgorithms.
	_ "crypto/sha1"
	_ "crypto/sha256"
	_ "crypto/sha3"
	_ "crypto/sha512"
	"hash"
	"regexp"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
)

type digestAlgorithm struct {
	name string
	hash crypto.Hash
}

// digestAlgorithms are those that a URI's fragment may name, the weakest first.
var digestAlgorithms = []digestAlgorithm{
	{"md5", crypto.MD5}, {"sha1", crypto.SHA1}, {"sha224", crypto.SHA224}, {"sha3_224", crypto.SHA3_224},
	{"sha256", crypto.SHA256}, {"sha3_256", crypto.SHA3_256}, {"sha384", crypto.SHA384}, {"sha3_384", crypto.SHA3_384},
	{"sha512", crypto.SHA512}, {"sha3_512", crypto.SHA3_512},
}

func findAlgorithm(name string) int {
	return slices.IndexFunc(digestAlgorithms, func(known digestAlgorithm) bool { return known.name == name })
}

// NewHash returns the hash for the algorithm of a Fragment's Digest, or nil if there is no such algorithm.
func NewHash(algorithm string) hash.Hash {
	if at := findAlgorithm(algorithm); at >= 0 {
		return digestAlgorithms[at].hash.New()
	}
	return nil
}

// IsDigest reports whether lower-case digits can be a digest of an algorithm that NewHash knows.
func IsDigest(algorithm, digits string) bool {
	hasher := NewHash(algorithm)
	return hasher != nil && len(digits) == 2*hasher.Size() && hexDigits.MatchString(digits)
}

// Fragment is what follows the # of an item's URI.
type Fragment struct {
	Name string
	// SHA256 is in lower-case hex.
	SHA256 string
	// Digest is the strongest digest of another algorithm, as in "sha512:HEX".
	Digest string
}

var (
	// A colon counts only before hex digits, so that "md5:list.txt" stays a name.
	digestPart = regexp.MustCompile(`^((?:md|sha|blake|ripemd)[-_a-z]*\d[-_a-z\d]*)(?:=(.*)|:([\da-f]{32,}))$`)
	// installerPart tells pip what to do with a download.
	installerPart = regexp.MustCompile(`^(egg|subdirectory)=`)
	hexDigits     = regexp.MustCompile(`^[\da-f]+$`)
	algorithmName = strings.NewReplacer("sha-", "sha", "-", "_")
)

// ParseFragment reads a decoded fragment: a name, or a list such as "sha256=HEX&egg=demo", as package indexes write it.
// What else such a list holds is the name. Errors are fault.InvalidSpec.
func ParseFragment(text string) (Fragment, error) {
	parts := strings.FieldsFunc(text, func(r rune) bool { return r == '&' || r == '#' })
	var names []string
	var unknown string
	digests := map[string]string{}
	for _, part := range parts {
		lower := strings.ToLower(strings.TrimSpace(part))
		found := digestPart.FindStringSubmatch(lower)
		if found == nil {
			if !installerPart.MatchString(lower) {
				names = append(names, part)
			}
			continue
		}
		algorithm, digits := algorithmName.Replace(found[1]), found[2]+found[3]
		switch hasher := NewHash(algorithm); {
		case hasher == nil && (len(digits) < 32 || !hexDigits.MatchString(digits)):
			names = append(names, part)
		case hasher == nil:
			unknown = algorithm
		case !IsDigest(algorithm, digits):
			return Fragment{}, fault.New(fault.InvalidSpec,
				"the URI's #%s= is not followed by %d hex digits; copy the whole digest", algorithm, 2*hasher.Size())
		case digests[algorithm] != "" && digests[algorithm] != digits:
			return Fragment{}, fault.New(fault.InvalidSpec, "the URI has two different %s digests; remove one", algorithm)
		default:
			digests[algorithm] = digits
		}
	}
	if len(names) == len(parts) {
		return Fragment{Name: text}, nil
	}
	if unknown != "" && len(digests) == 0 {
		return Fragment{}, fault.New(fault.InvalidSpec,
			"the URI has a %.20s digest, which cannot be verified; use #sha256= or #sha512= in its place", unknown)
	}
	fragment := Fragment{Name: strings.Join(names, "&"), SHA256: digests["sha256"]}
	for _, algorithm := range digestAlgorithms {
		if digits := digests[algorithm.name]; digits != "" && algorithm.hash != crypto.SHA256 {
			fragment.Digest = algorithm.name + ":" + digits
		}
	}
	return fragment, nil
}

// Digests spells the digests alone as a fragment, with its #. It is empty if there are none.
func (f Fragment) Digests() string {
	var parts []string
	if f.SHA256 != "" {
		parts = append(parts, "sha256="+f.SHA256)
	}
	if f.Digest != "" {
		parts = append(parts, strings.Replace(f.Digest, ":", "=", 1))
	}
	if len(parts) == 0 {
		return ""
	}
	return "#" + strings.Join(parts, "&")
}
