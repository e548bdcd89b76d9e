package web

import (
	"encoding/base64"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/net/http/httpguts"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// maxCredentialBytes, for each of the keys headers and query, is more than servers accept.
const maxCredentialBytes = 64 << 10

// credentials is all that goes only to the URI's own scheme, host and port.
type credentials struct {
	header http.Header
	// query has parameters such as "name=value", ready to send.
	query []string
	// unusedSecret is true if the item has a Secret, but none of the keys that log in.
	unusedSecret bool
}

// reservedHeaders would make a server send something other than the whole file, or wait for a body.
var reservedHeaders = []string{
	"Range", "If-Range", "If-Match", "If-None-Match", "If-Modified-Since", "If-Unmodified-Since",
	"Content-Length", "Transfer-Encoding",
}

func credentialsOf(secret source.Secret, user *url.Userinfo) (credentials, error) {
	for _, key := range []string{"headers", "query"} {
		if len(secret.Text(key)) > maxCredentialBytes {
			return credentials{}, fault.New(fault.InvalidSpec,
				"the Secret's %s has more than %d bytes: shorten it", key, maxCredentialBytes)
		}
	}
	header, err := parseHeaders(secret.Lines("headers"))
	if err != nil {
		return credentials{}, err
	}
	query, err := parseQuery(secret.Lines("query"))
	if err != nil {
		return credentials{}, err
	}
	authorization, err := login(secret, user)
	if err != nil {
		return credentials{}, err
	}
	if authorization != "" && header.Get("Authorization") == "" {
		header.Set("Authorization", authorization)
	}
	return credentials{header: header, query: query, unusedSecret: secret != nil && len(header)+len(query) == 0}, nil
}

func isBlankOrComment(line string) bool { return line == "" || line[0] == '#' }

// badLine repeats no part of the line, as even a header's name may be a misplaced token.
func badLine(key string, index int, problem string) error {
	return fault.New(fault.InvalidSpec, "line %d of the Secret's %s %s", index+1, key, problem)
}

func parseHeaders(lines []string) (http.Header, error) {
	header := http.Header{}
	for i, line := range lines {
		if isBlankOrComment(line) {
			continue
		}
		name, value, found := strings.Cut(line, ":")
		name, value = http.CanonicalHeaderKey(strings.TrimSpace(name)), strings.TrimSpace(value)
		switch {
		case !found || !httpguts.ValidHeaderFieldName(name):
			return nil, badLine("headers", i, `is not a header: write each on one line, as "Name: value", with no quotes`)
		case !httpguts.ValidHeaderFieldValue(value):
			return nil, badLine("headers", i, "holds a control character: remove it")
		case value == "":
			return nil, badLine("headers", i, "has no value after its colon: add one, or remove the line")
		case slices.Contains(reservedHeaders, name):
			return nil, badLine("headers", i, "sets "+name+", which only jobcache may set: remove the line")
		}
		header.Add(name, value)
	}
	return header, nil
}

// parseQuery keeps the spelling of what can be sent, as a signature may cover it.
func parseQuery(lines []string) ([]string, error) {
	var query []string
	for i, line := range lines {
		if isBlankOrComment(line) {
			continue
		}
		if strings.ContainsFunc(line, unicode.IsControl) {
			return nil, badLine("query", i, "holds a control character: remove it")
		}
		for parameter := range strings.SplitSeq(strings.TrimPrefix(line, "?"), "&") {
			if name := parameterName(parameter); strings.ContainsAny(name, ` ?"'`) || strings.Contains(name, "://") {
				return nil, badLine("query", i,
					`is not a query: write only what follows a URL's ?, as "name=value&other=value", with no quotes`)
			}
			if parameter != "" {
				query = append(query, strings.ReplaceAll(source.EscapeQuery(parameter), "#", "%23"))
			}
		}
	}
	return query, nil
}

func parameterName(parameter string) string {
	name, _, _ := strings.Cut(parameter, "=")
	return name
}

// login returns the Authorization for the Secret's token, else its username and password, else the user info.
func login(secret source.Secret, user *url.Userinfo) (string, error) {
	if token := secret.Text("token"); token != "" {
		if !httpguts.ValidHeaderFieldValue(token) {
			return "", fault.New(fault.InvalidSpec,
				"the Secret's token holds a line break or another control character: write it on one line")
		}
		return "Bearer " + strings.TrimPrefix(token, "Bearer "), nil
	}
	username, password := secret.Text("username"), secret.Text("password")
	if username == "" {
		username = user.Username()
	}
	if password == "" {
		password, _ = user.Password()
	}
	if username == "" && password == "" {
		return "", nil
	}
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(username+":"+password)), nil
}

// addTo puts the credentials into a request. A redirect may have repeated the query's parameters already.
func (c credentials) addTo(req *http.Request) {
	for name, values := range c.header {
		req.Header[name] = slices.Clone(values)
	}
	req.Host = c.header.Get("Host")

	query := strings.FieldsFunc(req.URL.RawQuery, func(r rune) bool { return r == '&' })
	present := len(query)
	for _, parameter := range c.query {
		if !slices.Contains(query[:present], parameter) {
			query = append(query, parameter)
		}
	}
	if len(query) > present {
		req.URL.RawQuery = strings.Join(query, "&")
	}
}

// selection is the part of the credentials that may also choose which bytes the server sends.
func (c credentials) selection() []string { return slices.Concat(c.header["Accept"], c.query) }
