package cloud

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/kubernetes"
)

const (
	// AzureTenant is the only tenant that Entra has.
	AzureTenant = "11111111-2222-3333-4444-555555555555"
	// AzureAudience is what Entra wants of a Kubernetes token.
	AzureAudience = "api://AzureADTokenExchange"
)

// Entra is Azure's token service, and also the token service of a registry at the same address.
type Entra struct {
	URL string
	// Lifetime is that of new tokens, in seconds.
	Lifetime atomic.Int64

	cluster kubernetes.Interface
	// trusted has "client credential", and scopes the scope of each token.
	trusted, scopes sync.Map
}

// StartEntra starts one. cluster verifies Kubernetes tokens, and is nil if none are traded.
func (s *Site) StartEntra(cluster kubernetes.Interface) *Entra {
	e := &Entra{cluster: cluster}
	e.Lifetime.Store(3600)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /"+AzureTenant+"/v2.0/.well-known/openid-configuration", func(w http.ResponseWriter, _ *http.Request) {
		base := e.URL + "/" + AzureTenant
		writeJSON(w, http.StatusOK, object{
			"issuer": base + "/v2.0", "token_endpoint": base + "/oauth2/v2.0/token", "authorization_endpoint": base + "/oauth2/v2.0/authorize",
		})
	})
	mux.HandleFunc("POST /"+AzureTenant+"/oauth2/v2.0/token", e.signIn)
	mux.HandleFunc("POST /oauth2/exchange", func(w http.ResponseWriter, r *http.Request) {
		e.registryToken(w, r, "access_token", "https://containerregistry.azure.net", "refresh_token", "refresh")
	})
	mux.HandleFunc("POST /oauth2/token", func(w http.ResponseWriter, r *http.Request) {
		e.registryToken(w, r, "refresh_token", "refresh", "access_token", r.PostFormValue("scope"))
	})
	e.URL = s.Serve(mux)
	return e
}

// Values returns the chart's workloadIdentity.azure.
func (e *Entra) Values(storage *Azurite) map[string]any {
	return object{
		"enabled": true, "audience": AzureAudience, "authority": e.URL, "tenantID": AzureTenant,
		"storageEndpoint": strings.TrimSuffix(storage.URL, AzureAccount) + "{account}",
	}
}

// Trust lets a Subject, or whoever has a secret, sign in as a client.
func (e *Entra) Trust(client, subjectOrSecret string) {
	e.trusted.Store(client+" "+subjectOrSecret, true)
}

// ScopeOf returns that of a token, or nil if there is no such token.
func (e *Entra) ScopeOf(token string) any {
	scope, _ := e.scopes.Load(token)
	return scope
}

func (e *Entra) signIn(w http.ResponseWriter, r *http.Request) {
	form := r.PostFormValue
	credential, refusal := form("client_secret"), "AADSTS7000215: Invalid client secret provided."
	if form("client_assertion_type") == "urn:ietf:params:oauth:client-assertion-type:jwt-bearer" {
		credential = subjectOf(r, e.cluster, form("client_assertion"), AzureAudience)
		refusal = "AADSTS700213: No matching federated identity record found for presented assertion subject '" + credential + "'."
	}
	resource, _, isDefault := strings.Cut(form("scope"), "/.default")
	if _, ok := e.trusted.Load(form("client_id") + " " + credential); !ok || !isDefault || form("grant_type") != "client_credentials" {
		refuse(w, "invalid_client", refusal+" Trace ID: "+rand.Text())
		return
	}
	token := entraToken(resource, form("client_id"), time.Duration(e.Lifetime.Load())*time.Second)
	e.scopes.Store(token, resource)
	writeJSON(w, http.StatusOK, object{"access_token": token, "token_type": "Bearer", "expires_in": e.Lifetime.Load()})
}

// registryToken trades the token in one field of the form for that in a field of the response.
func (e *Entra) registryToken(w http.ResponseWriter, r *http.Request, given, givenScope, wanted, wantedScope string) {
	if r.PostFormValue("grant_type") != given || r.PostFormValue("service") != r.Host || e.ScopeOf(r.PostFormValue(given)) != givenScope {
		writeJSON(w, http.StatusUnauthorized, object{"errors": []object{{"code": "UNAUTHORIZED", "message": "The token is not valid."}}})
		return
	}
	token := rand.Text()
	e.scopes.Store(token, wantedScope)
	writeJSON(w, http.StatusOK, object{wanted: token})
}

// entraToken has the claims that Azurite checks.
func entraToken(audience, client string, lifetime time.Duration) string {
	now := time.Now()
	claims, _ := json.Marshal(object{
		"aud": audience, "iss": "https://sts.windows.net/" + AzureTenant + "/", "tid": AzureTenant, "oid": client,
		"iat": now.Unix() - 1, "nbf": now.Unix() - 1, "exp": now.Add(lifetime).Unix() + 1,
	})
	encode := base64.RawURLEncoding.EncodeToString
	return encode([]byte(`{"alg":"RS256","typ":"JWT"}`)) + "." + encode(claims) + "." + encode([]byte(rand.Text()))
}
