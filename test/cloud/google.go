package cloud

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/kubernetes"
)

// The names by which Google knows the test's cluster.
const (
	GooglePool     = "project.svc.id.goog"
	GoogleCluster  = "projects/project/locations/europe-west1/clusters/test"
	GoogleProvider = "identitynamespace:" + GooglePool + ":https://container.googleapis.com/v1/" + GoogleCluster
)

const platformScope = "https://www.googleapis.com/auth/cloud-platform"

// Google is STS, the IAM credentials API and the OAuth server, and also a GCS that accepts only their tokens.
type Google struct {
	URL string
	// Lifetime is that of new tokens, in seconds.
	Lifetime atomic.Int64
	// Exchanges counts the Kubernetes tokens that were traded, and Expired the requests with a token that had ended.
	Exchanges, Expired atomic.Int64

	site    *Site
	cluster kubernetes.Interface
	// rights has "principal resource", tokens a grant for each token, and keys the public key of each email.
	rights, tokens, keys sync.Map
}

// grant is what an access token stands for.
type grant struct {
	principal, scope string
	expires          time.Time
	// bucket is empty unless the token was narrowed, and condition may narrow it further.
	bucket, condition string
}

// FineGrainedBucket is the name of a bucket that lacks uniform bucket-level access.
const FineGrainedBucket = "fine-grained"

// StartGoogle puts Google's checks before a GCS. cluster verifies Kubernetes tokens, and is nil if none are traded.
func (s *Site) StartGoogle(storage *GCS, cluster kubernetes.Interface) *Google {
	g := &Google{site: s, cluster: cluster}
	g.Lifetime.Store(3600)
	target, err := url.Parse(storage.URL)
	require.NoError(s.t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = s.Client.Transport
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/token", g.exchange)
	mux.HandleFunc("POST /v1/projects/-/serviceAccounts/{call}", g.impersonate)
	mux.HandleFunc("POST /token", g.signIn)
	for _, pattern := range []string{"GET /storage/v1/b/{bucket}/o", "GET /storage/v1/b/{bucket}/o/{name...}"} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			if status, message := g.authorize(r); status != http.StatusOK {
				writeJSON(w, status, object{"error": object{"code": status, "message": message}})
				return
			}
			proxy.ServeHTTP(w, r)
		})
	}
	g.URL = s.Serve(mux)
	return g
}

// Values returns the chart's workloadIdentity.gcp.
func (g *Google) Values() map[string]any {
	return object{
		"enabled": true, "audience": GooglePool, "cluster": GoogleCluster,
		"stsEndpoint": g.URL, "iamEndpoint": g.URL, "storageEndpoint": g.URL,
	}
}

// Allow lets a Subject or an email read a bucket, or act as the service account with an email.
func (g *Google) Allow(principal, resource string) { g.rights.Store(principal+" "+resource, true) }

func (g *Google) allows(principal, resource string) bool {
	_, allowed := g.rights.Load(principal + " " + resource)
	return allowed
}

// JSONKey returns a new key of the service account with an email.
func (g *Google) JSONKey(email string) []byte {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(g.site.t, err)
	der, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(g.site.t, err)
	g.keys.Store(email, &key.PublicKey)
	file, err := json.MarshalIndent(object{
		"type": "service_account", "client_email": email, "token_uri": g.URL + "/token", "private_key_id": "1",
		"private_key": string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})),
	}, "", "  ")
	require.NoError(g.site.t, err)
	return file
}

// ScopeOf returns that of a token, or "" if there is no such token.
func (g *Google) ScopeOf(token string) string { return g.grantOf(token).scope }

func (g *Google) grantOf(token string) grant {
	value, _ := g.tokens.Load(strings.TrimPrefix(token, "Bearer "))
	found, _ := value.(grant)
	return found
}

func (g *Google) issue(issued grant) (token string, expires time.Time) {
	if token = "ya29." + rand.Text(); issued.expires.IsZero() {
		issued.expires = time.Now().Add(time.Duration(g.Lifetime.Load()) * time.Second)
	}
	g.tokens.Store(token, issued)
	return token, issued.expires
}

func (g *Google) writeToken(w http.ResponseWriter, issued grant) {
	token, _ := g.issue(issued)
	answer := object{"access_token": token, "token_type": "Bearer", "issued_token_type": accessTokenType}
	if issued.bucket == "" { // Google may leave it out for a narrowed token.
		answer["expires_in"] = g.Lifetime.Load()
	}
	writeJSON(w, http.StatusOK, answer)
}

const accessTokenType = "urn:ietf:params:oauth:token-type:access_token"

func (g *Google) exchange(w http.ResponseWriter, r *http.Request) {
	switch form := r.PostFormValue; {
	case form("grant_type") != "urn:ietf:params:oauth:grant-type:token-exchange", form("requested_token_type") != accessTokenType:
		refuse(w, "invalid_request", "That is no token exchange.")
	case form("subject_token_type") == accessTokenType:
		g.narrow(w, g.grantOf(form("subject_token")), form("options"))
	case form("subject_token_type") != "urn:ietf:params:oauth:token-type:jwt", form("scope") == "":
		refuse(w, "invalid_request", "The token's type or the scope is wrong.")
	case form("audience") != GoogleProvider:
		refuse(w, "invalid_target", "There is no such provider.")
	default:
		subject := subjectOf(r, g.cluster, form("subject_token"), GooglePool)
		if subject == "" {
			refuse(w, "invalid_grant", "The token is not valid.")
			return
		}
		g.Exchanges.Add(1)
		g.writeToken(w, grant{principal: subject, scope: form("scope")})
	}
}

func (g *Google) narrow(w http.ResponseWriter, whole grant, options string) {
	var asked struct {
		AccessBoundary struct {
			AccessBoundaryRules []struct {
				AvailableResource     string
				AvailabilityCondition struct{ Expression string }
			}
		}
	}
	err := json.Unmarshal([]byte(options), &asked)
	rules := asked.AccessBoundary.AccessBoundaryRules
	if err != nil || len(rules) != 1 || whole.scope != platformScope || whole.bucket != "" {
		refuse(w, "invalid_request", "The token cannot be narrowed in that way.")
		return
	}
	whole.bucket = strings.TrimPrefix(rules[0].AvailableResource, "//storage.googleapis.com/projects/_/buckets/")
	whole.condition = rules[0].AvailabilityCondition.Expression
	g.writeToken(w, whole)
}

func (g *Google) impersonate(w http.ResponseWriter, r *http.Request) {
	caller := g.grantOf(r.Header.Get("Authorization"))
	email, isCall := strings.CutSuffix(r.PathValue("call"), ":generateAccessToken")
	var asked struct{ Scope []string }
	if json.NewDecoder(r.Body).Decode(&asked) != nil || !isCall || caller.scope != platformScope || !g.allows(caller.principal, email) {
		writeJSON(w, http.StatusForbidden, object{"error": object{
			"code": http.StatusForbidden, "status": "PERMISSION_DENIED", "message": "iam.serviceAccounts.getAccessToken is denied.",
		}})
		return
	}
	token, expires := g.issue(grant{principal: email, scope: strings.Join(asked.Scope, " ")})
	writeJSON(w, http.StatusOK, object{"accessToken": token, "expireTime": expires.UTC().Format(time.RFC3339)})
}

// signIn takes an assertion that a JSONKey has signed.
func (g *Google) signIn(w http.ResponseWriter, r *http.Request) {
	var claims struct {
		jwt.RegisteredClaims
		Scope string `json:"scope"`
	}
	_, err := jwt.ParseWithClaims(r.PostFormValue("assertion"), &claims, func(*jwt.Token) (any, error) {
		key, _ := g.keys.Load(claims.Issuer)
		return key, nil
	}, jwt.WithValidMethods([]string{"RS256"}))
	if err != nil {
		refuse(w, "invalid_grant", "Invalid JWT Signature.")
		return
	}
	g.writeToken(w, grant{principal: claims.Issuer, scope: claims.Scope})
}

func (g *Google) authorize(r *http.Request) (status int, message string) {
	caller, bucket := g.grantOf(r.Header.Get("Authorization")), r.PathValue("bucket")
	switch {
	case caller.principal == "":
		return http.StatusUnauthorized, "Anonymous caller does not have access."
	case time.Now().After(caller.expires):
		g.Expired.Add(1)
		return http.StatusUnauthorized, "Invalid Credentials"
	case caller.bucket != "" && bucket == FineGrainedBucket:
		return http.StatusPreconditionFailed, "This type of token needs uniform bucket-level access."
	case !g.allows(caller.principal, bucket), caller.bucket != "" && (caller.bucket != bucket || !meets(r, caller.condition)):
		return http.StatusForbidden, fmt.Sprintf("%s does not have access.", caller.principal)
	}
	return http.StatusOK, ""
}

// comparison matches the little of CEL that an access boundary needs.
var comparison = regexp.MustCompile(`(resource\.name|api\.getAttribute\("storage\.googleapis\.com/objectListPrefix", ""\))` +
	`( == |\.startsWith\()("(?:[^"\\]|\\.)*")`)

// meets reports whether a request meets any comparison in a condition.
func meets(r *http.Request, condition string) bool {
	resource, prefix := "projects/_/buckets/"+r.PathValue("bucket"), r.URL.Query().Get("prefix")
	if name := r.PathValue("name"); name != "" {
		resource, prefix = resource+"/objects/"+name, ""
	}
	return condition == "" || slices.ContainsFunc(comparison.FindAllStringSubmatch(condition, -1), func(parts []string) bool {
		value := prefix
		if parts[1] == "resource.name" {
			value = resource
		}
		literal, _ := strconv.Unquote(parts[3])
		return value == literal || parts[2] != " == " && strings.HasPrefix(value, literal)
	})
}
