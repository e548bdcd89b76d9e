package identity

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/gcs"
	"github.com/jobcache/jobcache/internal/source/oauth"
	"github.com/jobcache/jobcache/internal/source/objects"
)

const (
	annotationGoogleAccount = "iam.gke.io/gcp-service-account"

	platformScope   = "https://www.googleapis.com/auth/cloud-platform"
	accessTokenType = "urn:ietf:params:oauth:token-type:access_token"
)

var (
	googleEmail    = regexp.MustCompile(`^[-.\w]+@[-.a-z0-9]+\.gserviceaccount\.com$`)
	googleRegistry = regexp.MustCompile(`^([-a-z0-9]+-docker\.pkg\.dev|([a-z]+\.)?gcr\.io)$`)
	gkeCluster     = regexp.MustCompile(`^projects/[^/]+/locations/[^/]+/clusters/[^/]+$`)
)

// GCP is the chart's workloadIdentity.gcp.
type GCP struct {
	Common
	// Cluster is set on GKE. Elsewhere, the audience is the name of a workload identity provider.
	Cluster         string `json:"cluster"`
	STSEndpoint     string `json:"stsEndpoint"`
	IAMEndpoint     string `json:"iamEndpoint"`
	StorageEndpoint string `json:"storageEndpoint"`

	// provider is the name by which Google's STS knows the cluster.
	provider string
}

func (*GCP) name() string { return "gcp" }

func (g *GCP) complete() error {
	g.provider = strings.TrimPrefix(g.Audience, "https:")
	switch {
	case gkeCluster.MatchString(g.Cluster):
		g.provider = "identitynamespace:" + g.Audience + ":https://container.googleapis.com/v1/" + g.Cluster
	case g.Cluster != "" || !strings.HasPrefix(g.provider, "//iam."):
		return errors.New("on GKE, set audience to PROJECT.svc.id.goog and cluster to projects/PROJECT/locations/LOCATION/clusters/NAME; " +
			"elsewhere, set only audience, to //iam.googleapis.com/ and the name of the workload identity provider")
	}
	return errors.Join(
		completeEndpoint("stsEndpoint", &g.STSEndpoint, "https://sts.googleapis.com"),
		completeEndpoint("iamEndpoint", &g.IAMEndpoint, "https://iamcredentials.googleapis.com"),
		completeEndpoint("storageEndpoint", &g.StorageEndpoint, gcs.DefaultEndpoint))
}

func (*GCP) serves(scheme, registry string) bool {
	return scheme == "gs" || googleRegistry.MatchString(registry)
}

func (*GCP) settings() []string { return []string{gcs.BillingKey} }

func (*GCP) role(account *Account) (string, error) {
	if account.annotations[annotationGoogleAccount] == "" {
		return "its own federated principal", nil
	}
	return account.annotation(annotationGoogleAccount, "NAME@PROJECT.iam.gserviceaccount.com", googleEmail.MatchString)
}

// exchange asks Google's STS for an access token, in return for the subject_token in a form.
func (g *GCP) exchange(ctx context.Context, r *request, form url.Values) (lease[string], error) {
	form.Set("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange")
	form.Set("requested_token_type", accessTokenType)
	token, err := oauth.Request(ctx, r.http, g.STSEndpoint+"/v1/token", form)
	if err != nil {
		return lease[string]{}, err
	}
	return lease[string]{token.AccessToken, token.Expiry}, nil
}

// accessToken returns one of the account's own principal, or of the Google service account that it is annotated with.
func (g *GCP) accessToken(ctx context.Context, r *request, scope string) (lease[string], error) {
	return cached(ctx, r, []string{"access", scope}, func(ctx context.Context) (lease[string], error) {
		email := r.account.annotations[annotationGoogleAccount]
		token, err := r.token(ctx)
		if err != nil {
			return lease[string]{}, err
		}
		form := url.Values{
			"audience": {g.provider}, "scope": {scope},
			"subject_token": {token}, "subject_token_type": {"urn:ietf:params:oauth:token-type:jwt"},
		}
		if email == "" {
			return g.exchange(ctx, r, form)
		}
		form.Set("scope", platformScope)
		federated, err := g.exchange(ctx, r, form)
		if err != nil {
			return federated, err
		}
		var answer struct {
			AccessToken string
			ExpireTime  time.Time
		}
		err = r.post(ctx, call{
			url:         g.IAMEndpoint + "/v1/projects/-/serviceAccounts/" + email + ":generateAccessToken",
			contentType: "application/json", body: fmt.Sprintf(`{"scope":[%q],"lifetime":"%.0fs"}`, scope, lifetime.Seconds()),
			bearer: federated.value, unmarshal: json.Unmarshal,
		}, &answer)
		if err == nil && answer.AccessToken == "" {
			err = noCredential(g.IAMEndpoint)
		}
		return lease[string]{answer.AccessToken, answer.ExpireTime}, err
	})
}

func (g *GCP) storage(ctx context.Context, r *request) (secret lease[source.Secret], err error) {
	at, err := gcs.Parse(r.uri)
	if err != nil {
		return secret, err
	}
	var token lease[string]
	billed := r.settings.Text(gcs.BillingKey)
	if billed == "" { // A narrowed token has no right to charge a project.
		token, err = g.narrowToken(ctx, r, at)
	}
	if err == nil && token.value == "" {
		token, err = g.accessToken(ctx, r, gcs.ReadScope)
	}
	return secretOf(token.expires, gcs.TokenKey, token.value, gcs.EndpointKey, g.StorageEndpoint, gcs.BillingKey, billed), err
}

// narrowToken returns a token that reads only one item. It returns none, and no error, where Google does not allow that.
func (g *GCP) narrowToken(ctx context.Context, r *request, at gcs.Location) (lease[string], error) {
	whole, err := g.accessToken(ctx, r, platformScope)
	if err != nil {
		return lease[string]{}, err
	}
	narrow, err := g.exchange(ctx, r, url.Values{
		"subject_token": {whole.value}, "subject_token_type": {accessTokenType}, "options": {accessBoundary(at)},
	})
	if fault.ReasonOf(err) == fault.AccessDenied {
		return lease[string]{}, nil
	} else if err != nil {
		return lease[string]{}, err
	}
	narrow.expires = cmp.Or(narrow.expires, whole.expires) // Google states it only for some kinds of token.

	// A bucket without uniform bucket-level access answers every narrowed token with 412.
	query := objects.EncodeQuery(url.Values{"prefix": {at.Key}, "maxResults": {"1"}, "fields": {"kind"}})
	status, err := r.probe(ctx, g.StorageEndpoint+"/storage/v1/b/"+at.Bucket+"/o?"+query, narrow.value)
	if err != nil || status == http.StatusPreconditionFailed {
		return lease[string]{}, err
	}
	return narrow, nil
}

// accessBoundary is a Credential Access Boundary that reads one object, or those of a directory.
func accessBoundary(at gcs.Location) string {
	bucket := "projects/_/buckets/" + at.Bucket
	rule := map[string]any{
		"availableResource":    "//storage.googleapis.com/" + bucket,
		"availablePermissions": []string{"inRole:roles/storage.objectViewer"},
	}
	// Go's quoted strings are valid in CEL.
	name := strconv.Quote(bucket + "/objects/" + at.Key)
	reads, lists := "resource.name == "+name, at.Key+"/"
	if objects.IsDirectory(at.Key) {
		reads, lists = "resource.name.startsWith("+name+")", at.Key
	}
	if at.Key != "" {
		rule["availabilityCondition"] = map[string]string{
			"expression": reads + ` || api.getAttribute("storage.googleapis.com/objectListPrefix", "").startsWith(` + strconv.Quote(lists) + ")",
		}
	}
	boundary, _ := json.Marshal(map[string]any{"accessBoundary": map[string]any{"accessBoundaryRules": []any{rule}}}) // Only strings.
	// Google's own clients differ in how often they escape this for the form, so it has nothing that a second decoding changes.
	return strings.NewReplacer("%", `\u0025`, "+", `\u002b`).Replace(string(boundary))
}

// registry gives a token that can only read. Google cannot narrow one to a repository.
func (g *GCP) registry(ctx context.Context, r *request, _, _ string) (lease[source.Secret], error) {
	token, err := g.accessToken(ctx, r, platformScope+".read-only")
	return secretOf(token.expires, "username", "oauth2accesstoken", "password", token.value), err
}
