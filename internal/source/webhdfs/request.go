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
	answerTimeout     = time.Minute
	maxAnswerBytes    = 1 << 20
	maxExceptionBytes = 64 << 10
)

var (
	// errBadRequest is also how a server answers an operation that it does not know.
	errBadRequest = errors.New("400 Bad Request")
	errBadToken   = errors.New("the delegation token is expired, cancelled or malformed")
)

// ask sends a GET and decodes the JSON answer, unless that is nil.
func (p *protocol) ask(ctx context.Context, nameNode, path string, query url.Values, answer any) error {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	resp, err := p.send(ctx, http.MethodGet, nameNode, path, query)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxAnswerBytes))
	switch {
	case err != nil:
		return source.TransportFault(err)
	case answer != nil && json.Unmarshal(body, answer) != nil:
		return notWebHDFS(nameNode)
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
	req, err := http.NewRequestWithContext(ctx, method, p.scheme+"://"+nameNode+"/webhdfs/v1"+escaped+"?"+query.Encode(), nil)
	if err != nil {
		return nil, fault.New(fault.InvalidSpec, "%q is not a host and port: correct the URI, or the Secret's hdfs-site.xml", nameNode)
	}
	resp, err := p.client.Do(req)
	if errors.Is(err, http.ErrSchemeMismatch) {
		return nil, fault.New(fault.SourceUnavailable, "%s speaks plain HTTP: use a webhdfs:// URI, or name the HTTPS port, often 9871", nameNode)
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

// explain goes by the exception, since 403 is the status of most. token is the one that was sent, if any.
func (p *protocol) explain(resp *http.Response, path, token string) error {
	server := resp.Request.URL.Host
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxExceptionBytes)) // What came is enough to go by.
	var answer struct {
		RemoteException struct{ Exception, Message string }
	}
	_ = json.Unmarshal(body, &answer) // A filter or a proxy answers in HTML.
	exception, message := answer.RemoteException.Exception, answer.RemoteException.Message
	unauthenticated := resp.StatusCode == http.StatusUnauthorized || resp.StatusCode == http.StatusForbidden && (exception == "" || exception == "SecurityException")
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
		return fault.New(fault.AccessDenied, "%s says that %w: put a new one in the Secret's token, or use a keytab", server, errBadToken)
	case hadoop.DemandsKerberos(resp) && p.cluster.Kerberos == nil:
		return hadoop.NeedsKerberos()
	case unauthenticated:
		return fault.New(fault.AccessDenied, "%s refused %s with status %d: check the credentials in the item's Secret, and the server's log", server, p.cluster.User, resp.StatusCode)
	case strings.Contains(message, "Invalid path name"), exception == "InvalidPathException":
		return fault.New(fault.InvalidSpec, "%q is not a valid HDFS path: correct the URI", path)
	case resp.StatusCode == http.StatusBadRequest && exception == "":
		return fault.New(fault.InvalidSpec, "%s answered %w, and no exception: check that this is WebHDFS's port, "+
			"and use swebhdfs:// if it speaks TLS", server, errBadRequest)
	case resp.StatusCode == http.StatusBadRequest:
		return fault.New(fault.InvalidSpec, "%s answered %w for %q: %s", server, errBadRequest, path, quote(message, token))
	case exception != "":
		return fault.New(fault.SourceUnavailable, "%s answered %.60q for %q: %s", server, exception, path, quote(message, token))
	case resp.StatusCode == http.StatusNotFound:
		return notWebHDFS(server)
	}
	return source.StatusFault(resp)
}

// tokenParameter matches a token in a URL that a message repeats. A NameNode may have issued it for a redirect.
var tokenParameter = regexp.MustCompile(`(delegation|token)=[^&\s]+`)

// quote makes a server's message fit to show.
func quote(message, token string) string {
	if token != "" {
		message = strings.ReplaceAll(message, token, "...")
	}
	return hadoop.Quote(tokenParameter.ReplaceAllString(message, "$1=..."))
}

func notWebHDFS(server string) error {
	return fault.New(fault.SourceUnavailable, "%s does not answer as WebHDFS does: name the NameNode's HTTP port, often 9870, or use an hdfs:// URI for its RPC port", server)
}
