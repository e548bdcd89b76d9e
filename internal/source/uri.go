package source

import (
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/jobcache/jobcache/internal/fault"
)

// uriParts splits off the scheme, authority, path, query and fragment. A scheme needs a slash after
// its colon, so that "part:0.csv" is a relative path.
var uriParts = regexp.MustCompile(`^(?:([A-Za-z][A-Za-z0-9+.-]*):(/))?([^?#]*)(\?[^#]*)?(?:#(.*))?$`)

var hadoopSchemes = []string{"hdfs", "webhdfs", "swebhdfs"}

// ParseURI reads a URI as users type it, and splits off its decoded fragment. One with no scheme is
// completed by base: an absolute path replaces base's path, and a relative one is appended to it.
// As in Hadoop, hdfs:///path takes the host of a base with the same scheme.
// Errors are fault.InvalidSpec, and repeat no part of the URI, which may hold a credential.
func ParseURI(raw, base string) (uri *url.URL, fragment string, err error) {
	uri, fragment, err = parseReference("the URI", raw)
	if err != nil {
		return nil, "", err
	}
	hasBase := strings.TrimSpace(base) != ""
	switch {
	case uri.Path == "" && uri.Host == "":
		return nil, "", fault.New(fault.InvalidSpec, "the URI names nothing: write it like https://example.org/data.bin")
	case uri.Scheme != "" && (uri.Host != "" || !slices.Contains(hadoopSchemes, uri.Scheme) || !hasBase):
		return uri, fragment, nil
	case !hasBase:
		return nil, "", fault.New(fault.InvalidSpec,
			"the URI has no scheme: start it with one, such as https://, or set spec.baseURI")
	}
	root, _, err := parseReference("baseURI", base)
	if err != nil {
		return nil, "", err
	}
	if root.Scheme == "" {
		return nil, "", fault.New(fault.InvalidSpec, "baseURI has no scheme: write it like hdfs://namenode:8020/")
	}
	if uri.Scheme != "" {
		if uri.Scheme == root.Scheme {
			uri.Host = root.Host
		}
		return uri, fragment, nil
	}
	if !strings.HasSuffix(root.EscapedPath(), "/") {
		root.Path, root.RawPath = root.Path+"/", root.EscapedPath()+"/"
	}
	whole := root.ResolveReference(uri)
	if whole.RawQuery == "" && uri.Host == "" {
		whole.RawQuery = root.RawQuery // A container's access signature covers all that is in it.
	}
	lowerHost(whole)
	return whole, fragment, nil
}

func parseReference(what, raw string) (*url.URL, string, error) {
	raw = strings.TrimSpace(raw)
	if strings.ContainsFunc(raw, unicode.IsControl) {
		return nil, "", fault.New(fault.InvalidSpec,
			"%s holds a line break or another control character: write it on one line", what)
	}
	parts := uriParts.FindStringSubmatch(raw)
	scheme, rest, query, fragment := parts[1], parts[2]+parts[3], parts[4], parts[5]

	uri := &url.URL{}
	if after, ok := strings.CutPrefix(rest, "//"); ok {
		authority, _, _ := strings.Cut(after, "/")
		rest = after[len(authority):]
		hostAt := strings.LastIndex(authority, "@") + 1
		var err error
		uri, err = url.Parse("//" + escape(authority[:hostAt], "!$&'()*+,;=:@") + authority[hostAt:])
		if err != nil {
			return nil, "", fault.New(fault.InvalidSpec,
				"%s has a malformed host or port: correct it, and in a password write / as %%2F, ? as %%3F and # as %%23", what)
		}
	}
	uri.Scheme = strings.ToLower(scheme)
	uri.RawPath = escape(rest, pathPunctuation)
	uri.Path = unescape(rest)
	uri.RawQuery = EscapeQuery(strings.TrimPrefix(query, "?"))
	lowerHost(uri)
	return uri, unescape(fragment), nil
}

// ResolveLocation returns where a redirect from base leads. Servers write Location as loosely as users type URIs.
func ResolveLocation(base *url.URL, location string) (*url.URL, error) {
	reference, _, err := parseReference("its Location", location)
	if err != nil {
		return nil, fault.New(fault.SourceUnavailable,
			"%s redirected with a Location that is no URL: check the server", base.Host)
	}
	return base.ResolveReference(reference), nil
}

// lowerHost puts a host in lower case if it is certainly a DNS name. A name service, a bucket or an owner keeps its case.
func lowerHost(uri *url.URL) {
	if (uri.Scheme == "http" || uri.Scheme == "https" || uri.Scheme == "oci") && !strings.Contains(uri.Host, "%") {
		uri.Host = strings.ToLower(uri.Host)
	}
}

const pathPunctuation = "!$&'()*+,;=:@[]/"

// escape percent-encodes all but letters, digits, "-._~", marks and the escapes that text has already.
func escape(text, punctuation string) string {
	return escapeUnless(text, func(i int) bool {
		c := text[i]
		if c == '%' {
			return i+2 < len(text) && isHex(text[i+1]) && isHex(text[i+2])
		}
		alphanumeric := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
		return alphanumeric || strings.IndexByte("-._~"+punctuation, c) >= 0
	})
}

// EscapeQuery touches only what cannot be sent at all, as a signature may cover the query's spelling.
func EscapeQuery(query string) string {
	return escapeUnless(query, func(i int) bool { return ' ' < query[i] && query[i] <= '~' })
}

func escapeUnless(text string, keep func(i int) bool) string {
	var out strings.Builder
	for i := range len(text) {
		if keep(i) {
			out.WriteByte(text[i])
		} else {
			fmt.Fprintf(&out, "%%%02X", text[i])
		}
	}
	return out.String()
}

func isHex(c byte) bool { return strings.IndexByte("0123456789abcdefABCDEF", c) >= 0 }

// unescape decodes text, in which a % that starts no escape stands for itself.
func unescape(text string) string {
	decoded, _ := url.PathUnescape(escape(text, pathPunctuation)) // escape leaves nothing malformed.
	return decoded
}

// DefaultName is the URI's last path element, decoded and with its extension, or its host if it has no path.
func DefaultName(uri *url.URL) string {
	trimmed := strings.TrimRight(uri.Path, "/")
	if trimmed == "" {
		return uri.Hostname()
	}
	return trimmed[strings.LastIndex(trimmed, "/")+1:]
}

// AzureSchemes have a container where other URIs have a user's name.
var AzureSchemes = []string{"az", "abfs", "abfss", "wasb", "wasbs"}

// Redact returns uri without its query, and without any user info that may be a credential, so that it is safe to show.
func Redact(uri *url.URL) string {
	shown := url.URL{Scheme: uri.Scheme, Host: uri.Host, Path: uri.Path, RawPath: uri.RawPath}
	if !hasLogin(uri) {
		shown.User = uri.User
	}
	return shown.String()
}

// MayHoldCredential reports whether Redact leaves anything out.
func MayHoldCredential(uri *url.URL) bool { return hasLogin(uri) || uri.RawQuery != "" }

func hasLogin(uri *url.URL) bool {
	_, hasPassword := uri.User.Password()
	return hasPassword || uri.User != nil && !slices.Contains(AzureSchemes, uri.Scheme)
}
