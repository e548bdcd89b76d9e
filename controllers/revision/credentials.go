package revision

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/controllers/identity"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// credentials are the objects that an item names to reach its source. The zero value is an item that names none.
type credentials struct {
	// secret is not nil if the item names one, even an empty one.
	secret  source.Secret
	account *identity.Account
	// version changes whenever either does.
	version string
}

// key is the same for Secrets with the same data, whatever their names and versions. It stays the same while a cloud
// identity's short-lived credentials are renewed.
func (c credentials) key() content.Key {
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(c.secret)) {
		parts = append(parts, key, string(c.secret[key]))
	}
	if c.account != nil {
		parts = append(parts, string(c.account.Key))
	}
	return content.KeyOf(parts...)
}

// credentialsName is the same for locations that name the same objects. It is empty if they name none.
func (l Location) credentialsName() string {
	if l.ServiceAccount != "" {
		return l.Secret + "/" + l.ServiceAccount
	}
	return l.Secret
}

// credentials reads the objects that a location names.
func (r *Resolver) credentials(ctx context.Context, namespace string, location Location) (found credentials, err error) {
	if name := location.Secret; name != "" {
		var secret corev1.Secret
		err = r.Client.Live.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, &secret)
		if apierrors.IsNotFound(err) {
			return found, fault.New(fault.SecretNotFound,
				"there is no Secret %q in namespace %q; create it, or correct secretRef.name", name, namespace)
		} else if err != nil {
			return found, err
		}
		found.secret = source.NewSecret(secret.Data, secret.Annotations)
		found.version = string(secret.UID) + "/" + secret.ResourceVersion
	}
	if name := location.ServiceAccount; name != "" {
		uri, _, err := source.ParseURI(location.URI, "")
		if err != nil {
			return found, err
		}
		if found.account, err = r.Identity.Account(ctx, namespace, name, uri); err != nil {
			return found, err
		}
		found.version += "/" + string(found.account.Key)
	}
	return found, nil
}

// allCredentials reads what requests name, by credentialsName, and gives a fingerprint of their versions.
func (r *Resolver) allCredentials(
	ctx context.Context, namespace string, requests []Request,
) (map[string]credentials, string, error) {
	all := map[string]credentials{}
	var versions []string
	for _, request := range requests {
		name := request.location.credentialsName()
		if _, read := all[name]; read || name == "" {
			continue
		}
		found, err := r.credentials(ctx, namespace, request.location)
		if err != nil {
			return nil, "", fmt.Errorf("item %q: %w", request.Name, err)
		}
		all[name] = found
		versions = append(versions, found.version)
	}
	return all, string(content.KeyOf(versions...)), nil
}

// connection is all that the controller or an agent needs to open an item's source.
type connection struct {
	uri    *url.URL
	secret source.Secret
	tenant *source.Tenant
	// renew is set for a cloud identity.
	renew func(context.Context) (source.Secret, error)
}

// connect turns credentials into what a source takes. public is true when reading an item that all namespaces share.
func (r *Resolver) connect(
	ctx context.Context, namespace string, public bool, location Location, with credentials,
) (c connection, err error) {
	if c.uri, _, err = source.ParseURI(location.URI, ""); err != nil {
		return c, err
	}
	c.tenant = r.tenant(namespace, public)
	if with.account == nil {
		c.secret, c.tenant.FromChart = schemes.WithEndpoint(c.uri, with.secret, location.Endpoint)
	} else {
		c.tenant.FromChart = true
		c.renew = func(ctx context.Context) (source.Secret, error) {
			return r.Identity.Secret(ctx, with.account, c.uri, with.secret)
		}
		c.secret, err = c.renew(ctx)
	}
	if c.tenant.FromChart {
		c.tenant.Hosts = append(c.tenant.Hosts, schemes.Hosts(location.URI, "", c.secret)...)
	}
	return c, err
}

// config returns the start of a source's Config. Its Network reaches only the addresses that the tenant may use.
func (r *Resolver) config(c connection) source.Config {
	return source.Config{URI: c.uri, Secret: c.secret, Renew: c.renew, Network: r.Network.WithLocator(r.Addresses).For(c.tenant)}
}
