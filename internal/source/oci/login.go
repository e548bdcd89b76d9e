package oci

import (
	"context"
	"encoding/json"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
	"oras.land/oras-go/v2/registry"
	"oras.land/oras-go/v2/registry/remote/auth"
	"oras.land/oras-go/v2/registry/remote/credentials"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// login returns auth.EmptyCredential if the Secret has none for ref. It never runs a credential helper.
func login(secret source.Secret, ref registry.Reference) (auth.Credential, error) {
	if config := secret.Text(".dockerconfigjson", "config.json"); config != "" {
		return loginFromConfig(config, ref)
	}
	if auths := secret.Text(".dockercfg"); auths != "" { // This older kind of pull secret has only the entries.
		return loginFromConfig(`{"auths":`+auths+`}`, ref)
	}
	username, password, token := secret.Text("username"), secret.Text("password", "token"), secret.Text("token")
	switch {
	case username != "" && password != "":
		return auth.Credential{Username: username, Password: password}, nil
	case !httpguts.ValidHeaderFieldValue(token):
		return auth.EmptyCredential, fault.New(fault.InvalidSpec, "the Secret's token holds a line break or another control character: write it on one line")
	case token == "" && username+password != "":
		return auth.EmptyCredential, fault.New(fault.InvalidSpec, "the Secret has only part of a login: give it both username and password")
	}
	return auth.Credential{AccessToken: strings.TrimPrefix(token, "Bearer ")}, nil
}

// loginFromConfig picks the most specific entry, as kubelet does with a pull secret.
func loginFromConfig(text string, ref registry.Reference) (auth.Credential, error) {
	// The decoders' own errors may quote the password.
	malformed := fault.New(fault.InvalidSpec, "the Secret's .dockerconfigjson or .dockercfg is malformed: make it with kubectl create secret docker-registry")
	var config struct{ Auths map[string]json.RawMessage }
	if json.Unmarshal([]byte(text), &config) != nil {
		return auth.EmptyCredential, malformed
	}
	best, bestScore := "", -1
	for _, key := range slices.Sorted(maps.Keys(config.Auths)) {
		if score := specificity(key, ref); score > bestScore {
			best, bestScore = key, score
		}
	}
	if bestScore < 0 {
		return auth.EmptyCredential, nil
	}
	store, err := credentials.NewMemoryStoreFromDockerConfig([]byte(`{"auths":{"chosen":` + string(config.Auths[best]) + `}}`))
	if err != nil {
		return auth.EmptyCredential, malformed
	}
	credential, err := store.Get(context.Background(), "chosen")
	credential.Password = strings.TrimRight(credential.Password, "\r\n") // `echo user:password | base64` adds one.
	return credential, err
}

// specificity is higher for a longer path, and then for an exact host. It is negative if key,
// such as https://host/v1/, host/team or *.host, is not for ref.
func specificity(key string, ref registry.Reference) int {
	if _, rest, found := strings.Cut(key, "://"); found {
		key = rest
	}
	host, prefix, _ := strings.Cut(strings.TrimRight(key, "/")+"/", "/")
	prefix = strings.TrimPrefix(strings.TrimPrefix(prefix, "v1/"), "v2/")
	if !strings.HasPrefix(ref.Repository+"/", prefix) {
		return -1
	}
	if host = canonicalRegistry(host); host == ref.Registry {
		return 2*len(prefix) + 1
	}
	// path.Match's * stops at a slash, so with slashes for dots it matches only one label of the host.
	labels := strings.NewReplacer(".", "/", ":", "/:")
	if matched, _ := path.Match(labels.Replace(host), labels.Replace(ref.Registry)); matched {
		return 2 * len(prefix)
	}
	return -1
}
