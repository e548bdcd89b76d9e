package broker

import (
	"context"
	"crypto/sha256"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/internal/brokerapi"
)

const (
	extraNodeName = "authentication.kubernetes.io/node-name"
	// tokenCacheTTL is how long a reviewed token is remembered, and so how long a deleted agent's token keeps working.
	tokenCacheTTL = time.Minute
)

var errNotAnAgent = errors.New("the broker serves only jobcache's agents")

// authenticator finds a caller's node. The API server writes the node's name into the token, so an agent cannot pose as
// another node.
type authenticator struct {
	client    client.Writer
	agentUser string
	nodes     *cache.Expiring
}

func (a *authenticator) nodeOf(ctx context.Context, request *http.Request) (string, error) {
	token, ok := strings.CutPrefix(request.Header.Get("Authorization"), "Bearer ")
	if !ok || token == "" {
		return "", errNotAnAgent
	}
	digest := sha256.Sum256([]byte(token))
	if node, ok := a.nodes.Get(digest); ok {
		return node.(string), nil
	}
	review := &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: []string{brokerapi.Audience}},
	}
	if err := a.client.Create(ctx, review); err != nil {
		return "", err
	}
	status := review.Status
	node := status.User.Extra[extraNodeName]
	valid := status.Authenticated && slices.Contains(status.Audiences, brokerapi.Audience)
	if !valid || status.User.Username != a.agentUser || len(node) != 1 {
		return "", errNotAnAgent
	}
	a.nodes.Set(digest, node[0], tokenCacheTTL)
	return node[0], nil
}
