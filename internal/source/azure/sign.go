package azure

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"maps"
	"net/http"
	"slices"
	"strings"
)

// Microsoft's library for blobs would link Apache Arrow into every agent, so the two signatures that reading needs are
// made here. Azurite verifies both in the tests.

// APIVersion is that of all requests and signatures. Listings have version ids and encoded names since 2021.
const APIVersion = "2021-12-02"

// Sign returns the signature of these lines.
func Sign(key []byte, lines ...string) string {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(strings.Join(lines, "\n")))
	return base64.StdEncoding.EncodeToString(mac.Sum(nil))
}

var signedHeaders = []string{
	"Content-Encoding", "Content-Language", "Content-Length", "Content-MD5", "Content-Type", "Date",
	"If-Modified-Since", "If-Match", "If-None-Match", "If-Unmodified-Since", "Range",
}

// signSharedKey authorizes a request that has no body, no x-ms- header but the date and the version, and only
// lower-case parameters.
func signSharedKey(req *http.Request, account string, key []byte) {
	lines := []string{req.Method}
	for _, name := range signedHeaders {
		lines = append(lines, req.Header.Get(name))
	}
	lines = append(lines, "x-ms-date:"+req.Header.Get("X-Ms-Date"), "x-ms-version:"+APIVersion, "/"+account+req.URL.EscapedPath())
	query := req.URL.Query()
	for _, name := range slices.Sorted(maps.Keys(query)) {
		lines = append(lines, name+":"+query.Get(name))
	}
	req.Header.Set("Authorization", "SharedKey "+account+":"+Sign(key, lines...))
}
