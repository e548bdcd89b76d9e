package identity

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/azure"
	"github.com/jobcache/jobcache/internal/source/oauth"
)

const (
	annotationClientID = "azure.workload.identity/client-id"
	annotationTenantID = "azure.workload.identity/tenant-id"

	accountPlaceholder = "{account}"
	registryScope      = "https://containerregistry.azure.net/.default"
)

var acrHost = regexp.MustCompile(`^[-a-z0-9]+\.azurecr\.(io|cn|us)$`)

// Azure is the chart's workloadIdentity.azure.
type Azure struct {
	Common
	// TenantID is for the ServiceAccounts that name none.
	TenantID  string `json:"tenantID"`
	Authority string `json:"authority"`
	// StorageEndpoint has accountPlaceholder where a storage account's name goes.
	StorageEndpoint string `json:"storageEndpoint"`
}

func (*Azure) name() string { return "azure" }

func (a *Azure) complete() error {
	a.StorageEndpoint = cmp.Or(a.StorageEndpoint, "https://"+accountPlaceholder+azure.PublicSuffix)
	if !strings.Contains(a.StorageEndpoint, accountPlaceholder) {
		return errors.New("storageEndpoint lacks " + accountPlaceholder + ": write it like https://" + accountPlaceholder + azure.PublicSuffix)
	}
	_, err := a.endpointOf("account")
	return errors.Join(err, completeEndpoint("authority", &a.Authority, azure.DefaultAuthority))
}

func (a *Azure) endpointOf(account string) (*url.URL, error) {
	return source.ParseEndpoint("storageEndpoint", strings.ReplaceAll(a.StorageEndpoint, accountPlaceholder, account), "https")
}

func (*Azure) serves(scheme, registry string) bool {
	return slices.Contains(source.AzureSchemes, scheme) || acrHost.MatchString(registry)
}

func (*Azure) settings() []string { return []string{azure.AccountKey} }

const exampleID = "00000000-0000-0000-0000-000000000000"

func (a *Azure) role(account *Account) (string, error) {
	client, err := account.annotation(annotationClientID, exampleID, azure.IsID)
	if err == nil && !azure.IsID(a.tenantOf(account)) {
		_, err = account.annotation(annotationTenantID, exampleID, azure.IsID)
	}
	return fmt.Sprintf("the client %s of the tenant %s", client, a.tenantOf(account)), err
}

func (a *Azure) tenantOf(account *Account) string {
	return cmp.Or(account.annotations[annotationTenantID], a.TenantID)
}

func (a *Azure) accessToken(ctx context.Context, r *request, scope string) (lease[string], error) {
	return cached(ctx, r, []string{"access", scope}, func(ctx context.Context) (lease[string], error) {
		assertion, err := r.token(ctx)
		if err != nil {
			return lease[string]{}, err
		}
		token, err := oauth.Request(ctx, r.http, azure.TokenURL(a.Authority, a.tenantOf(r.account)), url.Values{
			"client_id": {r.account.annotations[annotationClientID]}, "scope": {scope}, "client_assertion": {assertion},
			"client_assertion_type": {"urn:ietf:params:oauth:client-assertion-type:jwt-bearer"},
		})
		if err != nil {
			return lease[string]{}, err
		}
		return lease[string]{token.AccessToken, token.Expiry}, nil
	})
}

func (a *Azure) storage(ctx context.Context, r *request) (secret lease[source.Secret], err error) {
	at, err := azure.Parse(r.uri)
	if err != nil {
		return secret, err
	}
	if at, err = azure.WithAccount(at, r.settings); err != nil {
		return secret, err
	}
	endpoint, err := a.endpointOf(at.Account)
	switch {
	case err != nil:
		return secret, err
	case at.SAS != "":
		return secret, fault.New(fault.InvalidSpec, "the item has both a signature in its URI and a serviceAccountName; remove one")
	case !slices.Contains([]string{"", endpoint.Host, at.Account + azure.PublicSuffix}, at.Host):
		return secret, fault.New(fault.InvalidSpec, "%s is not the host that the chart's workloadIdentity.azure.storageEndpoint "+
			"gives this account, and an identity is used nowhere else; correct the URI, or use secretRef", at.Host)
	}
	token, err := a.accessToken(ctx, r, azure.Scope(at.Account, endpoint))
	if err != nil {
		return secret, err
	}
	key, err := cached(ctx, r, []string{"delegation", at.Account}, func(ctx context.Context) (lease[delegationKey], error) {
		return r.delegationKey(ctx, endpoint, token)
	})
	if err != nil {
		return secret, err
	}
	sas, err := r.narrowestSAS(ctx, endpoint, at, key.value)
	if sas == "" && err == nil {
		return secretOf(token.expires, azure.AccountKey, at.Account, azure.EndpointKey, endpoint.String(), azure.TokenKey, token.value), nil
	}
	return secretOf(key.expires, azure.AccountKey, at.Account, azure.EndpointKey, endpoint.String(), azure.SASKey, sas), err
}

// registry trades Entra's token for ACR's refresh token, and that for a token that only pulls from one repository.
func (a *Azure) registry(ctx context.Context, r *request, host, repository string) (secret lease[source.Secret], err error) {
	entra, err := a.accessToken(ctx, r, registryScope)
	if err != nil {
		return secret, err
	}
	form := url.Values{
		"grant_type": {"access_token"}, "service": {host}, "tenant": {a.tenantOf(r.account)}, "access_token": {entra.value},
	}
	var answer struct {
		RefreshToken string `json:"refresh_token"`
	}
	err = r.post(ctx, call{
		url: "https://" + host + "/oauth2/exchange", contentType: "application/x-www-form-urlencoded", body: form.Encode(),
		unmarshal: json.Unmarshal, credentials: []string{entra.value},
	}, &answer)
	if err != nil {
		return secret, err
	}
	pull, err := oauth.Request(ctx, r.http, "https://"+host+"/oauth2/token", url.Values{
		"grant_type": {"refresh_token"}, "service": {host}, "refresh_token": {answer.RefreshToken},
		"scope": {"repository:" + repository + ":pull"},
	})
	if err != nil {
		return secret, err
	}
	return secretOf(entra.expires, "token", pull.AccessToken), nil
}
