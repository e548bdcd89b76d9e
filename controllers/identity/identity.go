// Package identity trades a ServiceAccount's token for short-lived cloud credentials that can read one item.
//
// The token goes only to the endpoints in the chart. The credentials come back as the data of a Secret that this package
// builds, with the chart's storage endpoint in it, so nothing that a tenant writes decides where they are sent.
package identity

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/lru"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/oauth"
	"github.com/jobcache/jobcache/internal/source/oci"
)

// Config is the chart's workloadIdentity.
type Config struct {
	AWS   AWS   `json:"aws"`
	GCP   GCP   `json:"gcp"`
	Azure Azure `json:"azure"`
}

// Common is what the chart says about each cloud.
type Common struct {
	Enabled bool `json:"enabled"`
	// Audience is that of the ServiceAccounts' tokens.
	Audience string `json:"audience"`
	// Registries are hosts that count as the cloud's registries, beside the usual ones.
	Registries []string `json:"registries"`
}

func (c *Common) common() *Common { return c }

// cloud is one provider's part of an exchange.
type cloud interface {
	common() *Common
	// name is the cloud's key in the chart.
	name() string
	// complete checks the chart's values, and fills in their defaults.
	complete() error
	// serves reports whether a scheme is that of the cloud's storage, or a host is one of its usual registries.
	serves(scheme, registry string) bool
	// settings returns the keys of a tenant's Secret that may accompany an identity.
	settings() []string
	// role returns what the account acts as in the cloud, for messages.
	role(*Account) (string, error)
	// storage and registry return the data of a Secret that reads the request's item.
	storage(context.Context, *request) (lease[source.Secret], error)
	registry(ctx context.Context, r *request, host, repository string) (lease[source.Secret], error)
}

// Exchanger gets cloud credentials for ServiceAccounts. It is safe for concurrent use.
type Exchanger struct {
	client kube.Client
	http   *http.Client
	clouds []cloud

	leases  *lru.Cache
	flights singleflight.Group
	// safeAudiences has those whose tokens the API server was seen to reject.
	safeAudiences sync.Map
}

// maxLeases bounds the cache of credentials, each of which takes a few KiB.
const maxLeases = 4096

// New checks config, and returns an Exchanger that reaches the clouds through network.
func New(config Config, c kube.Client, network *source.Network) (*Exchanger, error) {
	transport, err := network.AllowingAll().Transport(nil)
	if err != nil {
		return nil, err
	}
	e := &Exchanger{
		client: c, http: oauth.Client(transport), leases: lru.New(maxLeases),
		clouds: []cloud{&config.AWS, &config.GCP, &config.Azure},
	}
	for _, provider := range e.clouds {
		if !provider.common().Enabled {
			continue
		}
		if err = provider.complete(); provider.common().Audience == "" {
			err = errors.New("audience is not set")
		}
		if err != nil {
			return nil, fmt.Errorf("workloadIdentity.%s: %w", provider.name(), err)
		}
	}
	return e, nil
}

// completeEndpoint checks an endpoint of the chart, and gives it a default.
func completeEndpoint(name string, endpoint *string, unset string) error {
	if *endpoint == "" {
		*endpoint = unset
		return nil
	}
	parsed, err := source.ParseEndpoint(name, *endpoint, "https")
	if err == nil {
		*endpoint = parsed.String()
	}
	return err
}

// Account is a tenant's ServiceAccount.
type Account struct {
	Namespace, Name string
	// Key is the same for as long as the account stands for the same cloud identities.
	Key content.Key

	annotations map[string]string
}

var annotations = []string{annotationRole, annotationGoogleAccount, annotationClientID, annotationTenantID}

// Account reads a ServiceAccount, for use with a URI.
func (e *Exchanger) Account(ctx context.Context, namespace, name string, uri *url.URL) (*Account, error) {
	if err := e.Check(uri); err != nil { // Unless a cloud is enabled, the controller may not even read the account.
		return nil, err
	}
	if namespace == e.client.Namespace {
		return nil, fault.New(fault.InvalidSpec,
			"the ServiceAccounts in jobcache's own namespace cannot be used; put the JobCache in another namespace")
	}
	var object corev1.ServiceAccount
	err := e.client.Live.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, &object)
	if apierrors.IsNotFound(err) {
		return nil, fault.New(fault.ServiceAccountNotFound,
			"there is no ServiceAccount %q in namespace %q; create it, or correct serviceAccountName", name, namespace)
	} else if err != nil {
		return nil, err
	}
	account, parts := &Account{Namespace: namespace, Name: name, annotations: map[string]string{}}, []string{namespace, name}
	for _, key := range annotations {
		account.annotations[key] = strings.TrimSpace(object.Annotations[key])
		parts = append(parts, account.annotations[key])
	}
	account.Key = content.KeyOf(parts...)
	return account, nil
}

// annotation returns one that a cloud needs. valid tells whether a value has the right form, and example has it.
func (a *Account) annotation(key, example string, valid func(string) bool) (string, error) {
	value := a.annotations[key]
	if !valid(value) {
		return "", fault.New(fault.AccessDenied, "the ServiceAccount %q has no valid annotation %s; set it to a value like %s",
			a.Name, key, example)
	}
	return value, nil
}

// Check fails unless an enabled cloud serves a URI.
func (e *Exchanger) Check(uri *url.URL) error {
	_, err := e.cloudOf(uri)
	return err
}

func (e *Exchanger) cloudOf(uri *url.URL) (cloud, error) {
	var registry string
	if uri.Scheme == "oci" {
		registry = strings.ToLower(uri.Host)
	}
	at := slices.IndexFunc(e.clouds, func(provider cloud) bool {
		listed := slices.ContainsFunc(provider.common().Registries, func(host string) bool { return strings.EqualFold(host, registry) })
		return registry != "" && listed || provider.serves(uri.Scheme, registry)
	})
	switch {
	case at < 0:
		return nil, fault.New(fault.InvalidSpec, "serviceAccountName is only for s3://, gs://, az://, abfss:// and wasbs:// URIs, "+
			"and for oci:// URIs on ECR, Artifact Registry and ACR; write the URI in one of those ways, or use secretRef")
	case !e.clouds[at].common().Enabled:
		return nil, fault.New(fault.InvalidSpec, "serviceAccountName is turned off for this cloud; use secretRef, "+
			"or ask the cluster's administrator to set the chart's workloadIdentity.%s.enabled", e.clouds[at].name())
	}
	return e.clouds[at], nil
}

// request is one account's wish to read one item.
type request struct {
	*Exchanger
	cloud   cloud
	account *Account
	uri     *url.URL
	// settings is the item's Secret, which has only keys that the cloud allows.
	settings source.Secret
}

// Secret returns credentials with which an account reads a URI. settings is the item's own Secret, or nil.
// The caller must not change the result.
func (e *Exchanger) Secret(ctx context.Context, account *Account, uri *url.URL, settings source.Secret) (source.Secret, error) {
	provider, err := e.cloudOf(uri)
	if err != nil {
		return nil, err
	}
	key := []string{"item", uri.String()}
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		if !slices.ContainsFunc(provider.settings(), func(allowed string) bool { return source.SameKey(allowed, name) }) {
			return nil, fault.New(fault.InvalidSpec, "with serviceAccountName, the item's Secret may hold only %s, but it has %.100q; "+
				"remove that key or one of the two fields, since only the chart can name a server for an identity",
				strings.Join(provider.settings(), ", "), name)
		}
		key = append(key, name, settings.Text(name))
	}
	role, err := provider.role(account)
	if err != nil {
		return nil, err
	}
	r := &request{Exchanger: e, cloud: provider, account: account, uri: uri, settings: settings}
	secret, err := cached(ctx, r, key, r.exchange)
	if reason := fault.ReasonOf(err); reason == fault.AccessDenied {
		err = fmt.Errorf("the ServiceAccount %q cannot act as %s; have the cloud trust the subject %s with the audience %s: %w",
			account.Name, role, account.subject(), provider.common().Audience, err)
	} else if reason == fault.SourceUnavailable {
		err = fmt.Errorf("getting credentials for the ServiceAccount %q as %s: %w", account.Name, role, err)
	}
	return secret.value, err
}

func (r *request) exchange(ctx context.Context) (lease[source.Secret], error) {
	if r.uri.Scheme != "oci" {
		return r.cloud.storage(ctx, r)
	}
	host, repository, err := oci.Repository(r.uri)
	if err != nil {
		return lease[source.Secret]{}, err
	}
	return r.cloud.registry(ctx, r, host, repository)
}

// Describe says who an account is when it reads a URI, for a message about a request that was denied.
func (e *Exchanger) Describe(account *Account, uri *url.URL) string {
	described := fmt.Sprintf("the ServiceAccount %q", account.Name)
	if provider, err := e.cloudOf(uri); err == nil {
		role, _ := provider.role(account) // It has been used already.
		described += ", which acts as " + role
	}
	return described
}

func (a *Account) subject() string { return "system:serviceaccount:" + a.Namespace + ":" + a.Name }

// secretOf returns the data of a Secret with these keys and values.
func secretOf(expires time.Time, keysAndValues ...string) lease[source.Secret] {
	secret := source.Secret{}
	for pair := range slices.Chunk(keysAndValues, 2) {
		if pair[1] != "" {
			secret[pair[0]] = []byte(pair[1])
		}
	}
	return lease[source.Secret]{secret, expires}
}
