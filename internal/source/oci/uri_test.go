package oci

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

func TestName(t *testing.T) {
	sum := "@sha256:" + strings.Repeat("aB", 32)
	for rest, want := range map[string]string{
		"": "model", "/": "model", ":v1": "model", sum: "model", ":v1" + sum + "/": "model", ":v1/sub/a@2x:b.png": "a@2x:b.png",
	} {
		uri, _, err := source.ParseURI("oci://registry.test:5000/team/model"+rest, "")
		require.NoError(t, err)
		assert.Equal(t, want, Name(uri), rest)
	}
}

func TestBadSpecs(t *testing.T) {
	for rest, words := range map[string]string{
		"": "write it like", "/model:": "write it like", "/team/model:": "write it like", "/Model:v1": "lower-case", "/model@v1": "not a digest",
		"/model:sha256:abc": "not a tag", "/model?token=hunter2": "pull secret", "/../model:v1": "repository's name",
	} {
		requireRefusal(t, "oci://registry.test"+rest, nil, fault.InvalidSpec, words)
	}
	for key, value := range map[string]string{
		".dockerconfigjson": `{"auths":{"registry.test":{"auth":"` + base64.StdEncoding.EncodeToString([]byte("hunter2")) + `"}}}`,
		"password":          "hunter2",
		"OCI_PLAIN_HTTP":    "perhaps",
	} {
		requireRefusal(t, "oci://registry.test/model:v1", with(nil, key, value), fault.InvalidSpec, key)
	}
}

func TestPullSecretEntries(t *testing.T) {
	var entries []string
	for _, key := range []string{"https://index.docker.io/v1/", "registry.test", "registry.test/team", "Registry.test:5000", "*.registry.test"} {
		entries = append(entries, fmt.Sprintf(`%q:{"auth":%q}`, key, base64.StdEncoding.EncodeToString([]byte("me:"+key+"\n"))))
	}
	secret := with(nil, ".dockerconfigjson", `{"credsStore":"never-run","auths":{`+strings.Join(entries, ",")+`}}`)
	for name, want := range map[string]string{
		"docker.io/model":              "https://index.docker.io/v1/",
		"registry-1.docker.io/a/model": "https://index.docker.io/v1/",
		"registry.test/team/model":     "registry.test/team",
		"registry.test/team2/model":    "registry.test",
		"registry.test:5000/model":     "Registry.test:5000",
		"eu.registry.test/model":       "*.registry.test",
		"a.eu.registry.test/model":     "",
		"registry.test.other/model":    "",
	} {
		assert.Equal(t, want, open(t, "oci://"+name, secret).(*repository).credential.Password, name)
	}
	legacy := with(nil, ".dockercfg", "{"+entries[1]+"}")
	assert.Equal(t, "registry.test", open(t, "oci://registry.test/model", legacy).(*repository).credential.Password)
	assert.Equal(t, "https://registry-1.docker.io/v2/library/model", open(t, "oci://docker.io/model", nil).(*repository).baseURL)
}
