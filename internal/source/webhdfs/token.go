package webhdfs

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"time"
)

const cancelTimeout = 2 * time.Second

// readToken is the delegation token with which a Kerberos user reads. Without one, the NameNode
// would issue a token for each range, log it, and remember it for a day.
type readToken struct {
	// lock guards the other fields. It is a channel, so that waiting for it can be cancelled.
	lock          chan struct{}
	value, issuer string
}

// sendWithToken sends a GET that a DataNode will serve.
func (p *protocol) sendWithToken(ctx context.Context, nameNode, path string, query url.Values) (*http.Response, error) {
	if p.cluster.Kerberos == nil {
		return p.send(ctx, http.MethodGet, nameNode, path, query)
	}
	for stale := ""; ; {
		token, err := p.currentToken(ctx, nameNode, stale)
		if err != nil {
			return nil, err
		}
		query.Del("delegation")
		if token != "" { // A cluster without security issues none.
			query.Set("delegation", token)
		}
		resp, err := p.send(ctx, http.MethodGet, nameNode, path, query)
		if stale != "" || !errors.Is(err, errBadToken) {
			return resp, err
		}
		stale = token
	}
}

// currentToken fetches a token if there is none, or only the stale one.
func (p *protocol) currentToken(ctx context.Context, nameNode, stale string) (string, error) {
	select {
	case p.token.lock <- struct{}{}:
		defer func() { <-p.token.lock }()
	case <-ctx.Done():
		return "", ctx.Err()
	}
	if p.token.value == "" || p.token.value == stale {
		var result struct{ Token struct{ URLString string } }
		if err := p.getJSON(ctx, nameNode, "/", url.Values{"op": {"GETDELEGATIONTOKEN"}}, &result); err != nil {
			return "", err
		}
		p.token.value = result.Token.URLString
	}
	p.token.issuer = nameNode
	return p.token.value, nil
}

// cancelToken tries only once, because a token that is not cancelled expires by itself.
func (p *protocol) cancelToken() {
	ctx, cancel := context.WithTimeout(context.Background(), cancelTimeout)
	defer cancel()
	select {
	case p.token.lock <- struct{}{}:
		defer func() { <-p.token.lock }()
	case <-ctx.Done():
		return
	}
	if p.token.value == "" {
		return
	}
	query := url.Values{"op": {"CANCELDELEGATIONTOKEN"}, "token": {p.token.value}}
	if resp, err := p.send(ctx, http.MethodPut, p.token.issuer, "/", query); err == nil {
		_ = resp.Body.Close()
	}
	p.token.value = ""
}
