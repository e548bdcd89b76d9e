package identity

import (
	"context"
	"fmt"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/internal/fault"
)

const (
	// tokenSeconds is the least that the API server gives, and the most that the chart's admission policy allows.
	tokenSeconds = 600
	// tokenUse keeps tokens nearly new, since some of Google's access tokens end with the token that was traded for them.
	tokenUse   = 2 * time.Minute
	apiTimeout = 10 * time.Second
)

// token returns the account's Kubernetes token, for the cloud's audience.
func (r *request) token(ctx context.Context) (string, error) {
	token, err := cached(ctx, r, []string{"token"}, func(ctx context.Context) (lease[string], error) {
		ctx, cancel := context.WithTimeout(ctx, apiTimeout)
		defer cancel()
		audience := r.cloud.common().Audience
		account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: r.account.Namespace, Name: r.account.Name}}
		asked := &authenticationv1.TokenRequest{
			Spec: authenticationv1.TokenRequestSpec{Audiences: []string{audience}, ExpirationSeconds: new(int64(tokenSeconds))},
		}
		if err := r.client.SubResource("token").Create(ctx, account, asked); err != nil {
			return lease[string]{}, fault.New(fault.SourceUnavailable,
				"the API server gave no token (%w): check it, and the controller's rights", err)
		}
		return lease[string]{asked.Status.Token, time.Now().Add(tokenUse)}, r.checkAudience(ctx, audience, asked.Status.Token)
	})
	if err != nil {
		return "", err
	}
	return token.value, nil
}

// checkAudience fails if the API server accepts a token, as it would if the chart named one of its own audiences.
func (r *request) checkAudience(ctx context.Context, audience, token string) error {
	if _, safe := r.safeAudiences.Load(audience); safe {
		return nil
	}
	review := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}
	if err := r.client.Create(ctx, review); err != nil {
		return fmt.Errorf("reviewing a token: %w", err)
	}
	if review.Status.Authenticated {
		return fault.New(fault.InvalidSpec, "the API server accepts tokens for the audience %s, so none is sent to a cloud; "+
			"ask the cluster's administrator to change the chart's workloadIdentity.%s.audience", audience, r.cloud.name())
	}
	r.safeAudiences.Store(audience, true)
	return nil
}
