package gcs

import (
	"cmp"
	"context"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/jwt"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hadoop"
	"github.com/jobcache/jobcache/internal/source/oauth"
)

// The Secret's keys, beside a JSON key under any name.
const (
	EndpointKey = "STORAGE_EMULATOR_HOST"
	TokenKey    = "CLOUDSDK_AUTH_ACCESS_TOKEN"
	BillingKey  = "CLOUDSDK_BILLING_QUOTA_PROJECT"
	caKey       = "ca.crt"
)

const (
	// DefaultEndpoint is Google's own.
	DefaultEndpoint = "https://storage.googleapis.com"
	// ReadScope lets a token read objects, and pull from Artifact Registry.
	ReadScope = "https://www.googleapis.com/auth/devstorage.read_only"

	defaultTokenURL = "https://oauth2.googleapis.com/token"
)

// account is what a Secret says about the server and the caller.
type account struct {
	endpoint *url.URL
	// billingProject pays for the requests to a Requester Pays bucket.
	billingProject string
	// tokens is nil for anonymous requests.
	tokens *oauth.Tokens
}

// Endpoint returns the server that a Secret leads to.
func Endpoint(secret source.Secret) (*url.URL, error) {
	secret, err := hadoop.WithProperties(secret)
	if err != nil {
		return nil, err
	}
	raw := cmp.Or(secret.Text(EndpointKey, "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", "fs.gs.storage.root.url"), DefaultEndpoint)
	// Google's libraries take an emulator with no scheme to speak plain HTTP.
	return source.ParseEndpoint("the Secret's "+EndpointKey, strings.TrimSuffix(strings.TrimRight(raw, "/"), "/storage/v1"), "http")
}

func accountOf(saved source.Secret, transport http.RoundTripper) (found account, err error) {
	secret, err := hadoop.WithProperties(saved)
	if err != nil {
		return found, err
	}
	if found.endpoint, err = Endpoint(saved); err != nil {
		return found, err
	}
	found.billingProject = secret.Text(BillingKey, "fs.gs.requester.pays.project.id")
	key, err := findKey(secret)
	if err != nil {
		return found, err
	}
	token, err := secret.HeaderValue(TokenKey, "GOOGLE_OAUTH_ACCESS_TOKEN")
	switch {
	case err != nil:
	case token != "":
		found.tokens = oauth.Static(token)
	case key != jsonKey{}:
		found.tokens, err = key.tokens(oauth.Client(transport))
	case secret.Text("AWS_ACCESS_KEY_ID", "gs_access_key_id") != "":
		err = fault.New(fault.InvalidSpec, "the Secret has an HMAC key, which is for Google's S3 API: "+
			"write the URI with s3://, and set AWS_ENDPOINT_URL to %s", DefaultEndpoint)
	case saved != nil && found.endpoint.String() == DefaultEndpoint && secret.Text(caKey) == "":
		err = fault.New(fault.InvalidSpec, "the Secret has no Google credentials (it has %s): "+
			"store a service account's whole JSON key in it; a public bucket needs no secretRef", saved.KeyList())
	}
	return found, err
}

// renewing gives the access token of a Secret that is renewed elsewhere, and that is cheap to get.
func renewing(current func(context.Context) (source.Secret, error)) *oauth.Tokens {
	return &oauth.Tokens{Fetch: func(ctx context.Context) (*oauth2.Token, error) {
		secret, err := current(ctx)
		return &oauth2.Token{AccessToken: secret.Text(TokenKey), Expiry: time.Now()}, err
	}}
}

// jsonKey is a credentials file, as Google's console and gcloud write it.
type jsonKey struct {
	Type         string `json:"type"`
	TokenURL     string `json:"token_uri"`
	Email        string `json:"client_email"`
	PrivateKey   string `json:"private_key"`
	PrivateKeyID string `json:"private_key_id"`
	ClientID     string `json:"client_id"`
	ClientSecret string `json:"client_secret"`
	RefreshToken string `json:"refresh_token"`
}

const serviceAccount, authorizedUser = "service_account", "authorized_user"

// findKey looks at every value, because kubectl names a key after its file, and Google names that after the project.
func findKey(secret source.Secret) (found jsonKey, err error) {
	var foundIn string
	for _, name := range slices.Sorted(maps.Keys(secret)) {
		var key jsonKey
		if json.Unmarshal([]byte(secret.Text(name)), &key) != nil || key.Type == "" {
			continue
		}
		if foundIn != "" && key != found {
			return found, fault.New(fault.InvalidSpec, "the Secret has two JSON keys, %s and %s: remove one", foundIn, name)
		}
		found, foundIn = key, name
	}
	const hadoopPrefix = "fs.gs.auth.service.account."
	if email := secret.Text(hadoopPrefix + "email"); foundIn == "" && email != "" {
		found = jsonKey{
			Type: serviceAccount, Email: email, TokenURL: secret.Text("fs.gs.token.server.url"),
			PrivateKeyID: secret.Text(hadoopPrefix + "private.key.id"),
			PrivateKey:   strings.ReplaceAll(secret.Text(hadoopPrefix+"private.key"), `\n`, "\n"),
		}
	}
	return found, nil
}

func (k jsonKey) tokens(client *http.Client) (*oauth.Tokens, error) {
	tokenURL := cmp.Or(k.TokenURL, defaultTokenURL)
	var fetch func(context.Context) (*oauth2.Token, error)
	switch block, _ := pem.Decode([]byte(k.PrivateKey)); {
	case k.Type == serviceAccount && (block == nil || k.Email == ""):
		return nil, fault.New(fault.InvalidSpec,
			"the Secret's JSON key lacks its client_email or a whole private_key: store the file as Google made it")
	case k.Type == serviceAccount:
		config := jwt.Config{
			Email: k.Email, PrivateKey: []byte(k.PrivateKey), PrivateKeyID: k.PrivateKeyID,
			Scopes: []string{ReadScope}, TokenURL: tokenURL,
		}
		fetch = func(ctx context.Context) (*oauth2.Token, error) {
			token, err := config.TokenSource(oauth.Context(ctx, client)).Token()
			return token, oauth.Explain(err)
		}
	case k.Type == authorizedUser:
		fetch = func(ctx context.Context) (*oauth2.Token, error) {
			return oauth.Request(ctx, client, tokenURL, url.Values{
				"grant_type": {"refresh_token"}, "refresh_token": {k.RefreshToken},
				"client_id": {k.ClientID}, "client_secret": {k.ClientSecret},
			})
		}
	default: // The other types name files, programs or metadata addresses, which would be ours and not the tenant's.
		return nil, fault.New(fault.InvalidSpec, "the Secret's JSON key has the type %.40q, and only %s and %s are read: "+
			"for workload identity, set the item's serviceAccountName instead", k.Type, serviceAccount, authorizedUser)
	}
	return &oauth.Tokens{Fetch: func(ctx context.Context) (*oauth2.Token, error) {
		token, err := fetch(ctx)
		if err != nil {
			return nil, fmt.Errorf("the Secret's JSON key gives no access token, so check that it is still active: %w", err)
		}
		return token, nil
	}}, nil
}
