package azure

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"golang.org/x/oauth2"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hadoop"
	"github.com/jobcache/jobcache/internal/source/oauth"
)

// The Secret's keys, as the Azure CLI spells them. Other tools' spellings are beside the code that reads each.
const (
	AccountKey    = "AZURE_STORAGE_ACCOUNT"
	EndpointKey   = "AZURE_STORAGE_SERVICE_ENDPOINT"
	SASKey        = "AZURE_STORAGE_SAS_TOKEN"
	TokenKey      = "AZURE_STORAGE_TOKEN"
	connectionKey = "AZURE_STORAGE_CONNECTION_STRING"
	caKey         = "ca.crt"
)

var (
	accountKeys  = []string{AccountKey, "AZURE_STORAGE_ACCOUNT_NAME", "AccountName"}
	endpointKeys = []string{EndpointKey, "AZURE_STORAGE_ENDPOINT", "BlobEndpoint"}
)

// DefaultAuthority is Entra's address in Azure's public cloud.
const DefaultAuthority = "https://login.microsoftonline.com"

// account is what a URI and a Secret say about the server and the caller. It has at most one kind of credential.
type account struct {
	name     string
	endpoint *url.URL

	sharedKey []byte
	sas       string
	tokens    *oauth.Tokens
}

// settings is a Secret, with the parts of its connection string and its Hadoop properties as keys of their own.
type settings struct {
	source.Secret
	at Location
}

func readSettings(at Location, saved source.Secret) (settings, error) {
	secret, err := hadoop.WithProperties(saved)
	if err != nil {
		return settings{}, err
	}
	for part := range strings.SplitSeq(secret.Text(connectionKey, "connectionString"), ";") {
		name, value, _ := strings.Cut(part, "=")
		if name = strings.TrimSpace(name); name != "" && value != "" {
			secret[name] = []byte(value)
		}
	}
	at, err = WithAccount(at, secret)
	return settings{Secret: secret, at: at}, err
}

// WithAccount gives a location the storage account that a Secret names. It fails if the two name different ones, or if
// there is no valid account and the Secret names no server either.
func WithAccount(at Location, secret source.Secret) (Location, error) {
	named := strings.ToLower(secret.Text(accountKeys...))
	switch at.Account = cmp.Or(at.Account, named); {
	case named != "" && named != at.Account:
		return at, fault.New(fault.InvalidSpec, "the URI names the storage account %q, but the Secret is for %.40q: "+
			"correct one of them", at.Account, named)
	case !accountName.MatchString(at.Account) && secret.Text(endpointKeys...) == "":
		return at, fault.New(fault.InvalidSpec, "neither the URI nor a Secret names the storage account: "+
			"write the URI like az://container@account/path, or give the item a Secret with %s", AccountKey)
	}
	return at, nil
}

// hadoopKeys returns the names of a property for the account's two hosts, and then the name that is for any account.
func (s settings) hadoopKeys(property string) []string {
	host := cmp.Or(s.at.Host, s.at.Account+PublicSuffix)
	return []string{property + "." + strings.Replace(host, ".blob.", ".dfs.", 1), property + "." + host, property}
}

// find returns the value of the first key that has one, or else that of a Hadoop property.
func (s settings) find(hadoopProperty string, keys ...string) string {
	return cmp.Or(s.Text(keys...), s.Text(s.hadoopKeys(hadoopProperty)...))
}

// Endpoint returns the server that a URI and its Secret lead to.
func Endpoint(at Location, secret source.Secret) (*url.URL, error) {
	s, err := readSettings(at, secret)
	if err != nil {
		return nil, err
	}
	return s.endpoint()
}

func (s settings) endpoint() (*url.URL, error) {
	// abfs:// and wasb:// get TLS too.
	raw := cmp.Or(s.Text(endpointKeys...), s.at.Host, s.at.Account+".blob."+cmp.Or(s.Text("EndpointSuffix"), "core.windows.net"))
	return source.ParseEndpoint("the Secret's BlobEndpoint or "+EndpointKey, raw, "https")
}

func accountOf(at Location, saved source.Secret, transport http.RoundTripper) (found account, err error) {
	s, err := readSettings(at, saved)
	if err != nil {
		return found, err
	}
	found.name = s.at.Account
	if found.endpoint, err = s.endpoint(); err != nil {
		return found, err
	}
	key := s.find("fs.azure.account.key",
		"AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AccountKey")
	sas := cmp.Or(at.SAS, s.Text(s.hadoopKeys("fs.azure.sas."+at.Container)...),
		s.find("fs.azure.sas.fixed.token", SASKey, "SharedAccessSignature", "sasKey"))
	token, err := s.HeaderValue(TokenKey)
	switch {
	case err != nil:
	case key != "" && at.SAS == "":
		if found.sharedKey, err = base64.StdEncoding.DecodeString(key); err != nil || found.name == "" {
			err = fault.New(fault.InvalidSpec, "the Secret's account key is not in base64, or its account is not named: "+
				"copy the whole key to AZURE_STORAGE_KEY, and set %s", AccountKey)
		}
	case sas != "":
		// The portal shows a signature alone, after a ?, and at the end of a URL.
		if found.sas = source.EscapeQuery(sas[strings.Index(sas, "?")+1:]); !isSAS(found.sas) {
			err = fault.New(fault.InvalidSpec, "the Secret's %s has no sig=: copy the whole signature, in quotes", SASKey)
		}
	case token != "":
		found.tokens = oauth.Static(token)
	default:
		found.tokens, err = s.servicePrincipal(found.name, found.endpoint, oauth.Client(transport))
		if err == nil && found.tokens == nil && saved != nil && !s.namesServer() {
			err = fault.New(fault.InvalidSpec, "the Secret has no Azure credentials for this account (it has %s): give it %s, "+
				"AZURE_STORAGE_KEY or %s; a public container needs no secretRef", saved.KeyList(), connectionKey, SASKey)
		}
	}
	return found, err
}

// namesServer reports whether a Secret has any use without credentials.
func (s settings) namesServer() bool {
	return s.Text(accountKeys...)+s.Text(endpointKeys...)+s.Text(caKey) != ""
}

// servicePrincipal returns nil if the Secret has none.
func (s settings) servicePrincipal(account string, endpoint *url.URL, client *http.Client) (*oauth.Tokens, error) {
	const hadoopPrefix = "fs.azure.account.oauth2.client."
	id := s.find(hadoopPrefix+"id", "AZURE_CLIENT_ID", "AZ_CLIENT_ID", "AZCOPY_SPA_APPLICATION_ID", "clientId")
	secret := s.find(hadoopPrefix+"secret", "AZURE_CLIENT_SECRET", "AZ_CLIENT_SECRET", "AZCOPY_SPA_CLIENT_SECRET", "clientSecret")
	tenant := s.Text("AZURE_TENANT_ID", "AZ_TENANT_ID", "AZCOPY_TENANT_ID", "tenantId")
	authority := cmp.Or(s.Text("AZURE_AUTHORITY_HOST", "authorityHost"), DefaultAuthority)
	if parts := hadoopTokenURL.FindStringSubmatch(s.Text(s.hadoopKeys(hadoopPrefix + "endpoint")...)); parts != nil {
		authority, tenant = parts[1], parts[2]
	}
	if id+secret == "" {
		return nil, nil
	}
	if id == "" || secret == "" || !IsID(tenant) {
		return nil, fault.New(fault.InvalidSpec, "the Secret has only part of a service principal: give it AZURE_TENANT_ID, "+
			"AZURE_CLIENT_ID and AZURE_CLIENT_SECRET, since certificates and managed identities are not read from a Secret")
	}
	server, err := source.ParseEndpoint("the Secret's AZURE_AUTHORITY_HOST", authority, "https")
	if err != nil {
		return nil, err
	}
	form := url.Values{"client_id": {id}, "client_secret": {secret}, "scope": {Scope(account, endpoint)}}
	return &oauth.Tokens{Fetch: func(ctx context.Context) (*oauth2.Token, error) {
		token, err := oauth.Request(ctx, client, TokenURL(server.String(), tenant), form)
		if err != nil {
			return nil, fmt.Errorf("the Secret's service principal %.40q cannot sign in, so check its secret and tenant: %w", id, err)
		}
		return token, nil
	}}, nil
}

var (
	hadoopTokenURL = regexp.MustCompile(`^(.+)/([^/]+)/oauth2/(?:v2\.0/)?token$`)
	idOrDomain     = regexp.MustCompile(`^[A-Za-z0-9][-.A-Za-z0-9]{0,252}$`)
)

// IsID reports whether text can be the id of a tenant or of a client.
func IsID(text string) bool { return idOrDomain.MatchString(text) }

// TokenURL is the address at which Entra gives a tenant's tokens.
func TokenURL(authority, tenant string) string {
	return authority + "/" + tenant + "/oauth2/v2.0/token"
}

// Scope is what to ask Entra for. At an account's own host, that is a token which no other account accepts.
func Scope(account string, endpoint *url.URL) string {
	if strings.HasPrefix(endpoint.Host, account+".blob.core.") {
		return "https://" + endpoint.Hostname() + "/.default"
	}
	return "https://storage.azure.com/.default"
}
