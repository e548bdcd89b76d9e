package webhdfs

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hadoop"
)

const (
	requestTimeout    = time.Minute
	maxResponseBytes  = 1 << 20
	maxExceptionBytes = 64 << 10
)

var (
	// errBadRequest is also how a server answers an operation that it does not know.
	errBadRequest = errors.New("400 Bad Request")
	errBadToken   = errors.New("the delegation token is expired, cancelled or malformed")
)

// getJSON sends a GET and decodes the JSON answer, unless that is nil.
func (p *protocol) getJSON(ctx context.Context, nameNode, path string, query url.Values, result any) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	resp, err := p.send(ctx, http.MethodGet, nameNode, path, query)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxResponseBytes))
	switch {
	case err != nil:
		return source.TransportFault(err)
	case result != nil && json.Unmarshal(body, result) != nil:
		return notWebHDFSError(nameNode)
	}
	return nil
}

// send adds the user's identity, follows a redirect to a DataNode, and returns a response of status 200.
func (p *protocol) send(ctx context.Context, method, nameNode, path string, query url.Values) (*http.Response, error) {
	switch {
	case p.cluster.Token != "":
		query.Set("delegation", p.cluster.Token)
	case p.cluster.Kerberos == nil:
		query.Set("user.name", p.cluster.User)
	}
	// Marks such as + and ; mean something to some servers even in a path, so all are escaped.
	escaped := strings.NewReplacer("%2F", "/", "+", "%20").Replace(url.QueryEscape(path))
	address := p.scheme + "://" + nameNode + "/webhdfs/v1" + escaped + "?" + query.Encode()
	req, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		return nil, fault.New(fault.InvalidSpec,
			"%q is not a host and port: correct the URI, or the Secret's hdfs-site.xml", nameNode)
	}
	resp, err := p.client.Do(req)
	if errors.Is(err, http.ErrSchemeMismatch) {
		return nil, fault.New(fault.SourceUnavailable,
			"%s speaks plain HTTP: use a webhdfs:// URI, or name the HTTPS port, often 9871", nameNode)
	}
	if err != nil {
		return nil, source.TransportFault(err)
	}
	if resp.StatusCode != http.StatusOK {
		defer resp.Body.Close()
		return nil, p.explain(resp, path, query.Get("delegation"))
	}
	return resp, nil
}

// explain looks at the exception's name, because most exceptions have the status 403.
// token is the one that was sent, if any.
func (p *protocol) explain(resp *http.Response, path, token string) error {
	server := resp.Request.URL.Host
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxExceptionBytes)) // A partial body is good enough.
	var result struct {
		RemoteException struct{ Exception, Message string }
	}
	_ = json.Unmarshal(body, &result) // A filter or a proxy answers in HTML.
	exception, message := result.RemoteException.Exception, result.RemoteException.Message
	unauthenticated := resp.StatusCode == http.StatusUnauthorized ||
		resp.StatusCode == http.StatusForbidden && (exception == "" || exception == "SecurityException")
	switch {
	case exception == "StandbyException", unauthenticated && strings.Contains(string(body), "StandbyException"):
		return hadoop.Standby(server)
	case unauthenticated && strings.Contains(string(body), "RetriableException"):
		return fault.New(fault.SourceUnavailable, "the NameNode %s is still starting: wait for it", server)
	case exception == "FileNotFoundException", exception == "ParentNotDirectoryException":
		return hadoop.Missing(path)
	case strings.HasSuffix(exception, "AccessControlException"), exception == "AuthorizationException":
		return p.cluster.Denied(path)
	case token != "" && (unauthenticated || exception == "InvalidToken"):
		return fault.New(fault.AccessDenied,
			"%s says that %w: put a new one in the Secret's token, or use a keytab", server, errBadToken)
	case hadoop.DemandsKerberos(resp) && p.cluster.Kerberos == nil:
		return hadoop.NeedsKerberos()
	case unauthenticated:
		return fault.New(fault.AccessDenied, "%s refused %s with status %d: "+
			"check the credentials in the item's Secret, and the server's log", server, p.cluster.User, resp.StatusCode)
	case strings.Contains(message, "Invalid path name"), exception == "InvalidPathException":
		return fault.New(fault.InvalidSpec, "%q is not a valid HDFS path: correct the URI", path)
	case resp.StatusCode == http.StatusBadRequest && exception == "":
		return fault.New(fault.InvalidSpec, "%s answered %w, and no exception: check that this is WebHDFS's port, "+
			"and use swebhdfs:// if it speaks TLS", server, errBadRequest)
	case resp.StatusCode == http.StatusBadRequest:
		return fault.New(fault.InvalidSpec, "%s answered %w for %q: %s", server, errBadRequest, path, quote(message, token))
	case exception != "":
		return fault.New(fault.SourceUnavailable, "%s answered %.60q for %q: %s",
			server, exception, path, quote(message, token))
	case resp.StatusCode == http.StatusNotFound:
		return notWebHDFSError(server)
	}
	return source.StatusFault(resp)
}

// tokenParameter matches a token in a URL that a message repeats. A NameNode may have issued it for a redirect.
var tokenParameter = regexp.MustCompile(`(delegation|token)=[^&\s]+`)

// quote returns the first line of a server's message, without any token.
func quote(message, token string) string {
	if token != "" {
		message = strings.ReplaceAll(message, token, "...")
	}
	return hadoop.Quote(tokenParameter.ReplaceAllString(message, "$1=..."))
}

func notWebHDFSError(server string) error {
	return fault.New(fault.SourceUnavailable, "%s does not answer as WebHDFS does: "+
		"name the NameNode's HTTP port, often 9870, or use an hdfs:// URI for its RPC port", server)
}
