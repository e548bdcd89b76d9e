package controllers_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

const someDigest = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"

func TestTheSchemaValidatesAJobCache(t *testing.T) {
	tn := newTenant(t)
	const one = "files: [{uri: a}]\n"
	items := func(field string, count int) string {
		return field + ": [" + strings.Repeat("{uri: a},", count) + "]\n"
	}
	for about, c := range map[string]struct{ name, spec, refusal string }{
		"128 items":            {spec: items("files", 64) + items("archives", 64)},
		"129 files":            {spec: items("files", 129), refusal: "128"},
		"129 items in all":     {spec: items("files", 64) + items("archives", 65), refusal: "at most 128 items"},
		"no item":              {spec: "files: []", refusal: "at least one item"},
		"no URI":               {spec: "files: [{name: a}]", refusal: "uri"},
		"a name of 63":         {name: strings.Repeat("n", 63), spec: one},
		"a name of 64":         {name: strings.Repeat("n", 64), spec: one, refusal: "at most 63 characters"},
		"a long item name":     {spec: "files: [{uri: a, name: " + strings.Repeat("n", 256) + "}]", refusal: "255"},
		"durations":            {spec: one + "maxAge: 1h30m\nretention: 1.5s"},
		"zero":                 {spec: one + "maxAge: '0'\nretention: 0s"},
		"the longest duration": {spec: one + "retention: 99999h99999h99999h99999h"},
		"days":                 {spec: one + "maxAge: 7d", refusal: "such as 90s"},
		"no unit":              {spec: one + "retention: '600'", refusal: "such as 90s"},
		"a number":             {spec: one + "retention: 600", refusal: "must be of type string"},
		"a negative duration":  {spec: one + "maxAge: -1s", refusal: "such as 90s"},
		"an empty duration":    {spec: one + "maxAge: ''", refusal: "such as 90s"},
		"an overflow":          {spec: one + "retention: 9999999h", refusal: "such as 90s"},
		"a digest in capitals": {spec: "files: [{uri: a, sha256: " + strings.ToUpper(someDigest) + "}]"},
		"a short digest":       {spec: "files: [{uri: a, sha256: " + someDigest[1:] + "}]", refusal: "sha256"},
		"a digest not in hex":  {spec: "archives: [{uri: a, sha256: z" + someDigest[1:] + "}]", refusal: "sha256"},
		"a relative mountPath": {spec: one + "mountPath: data", refusal: "absolute path"},
		"the root":             {spec: one + "mountPath: /", refusal: "absolute path"},
		"dots in mountPath":    {spec: one + "mountPath: /a/../b", refusal: "absolute path"},
		"an archive on demand": {spec: "archives: [{uri: a, fetchPolicy: OnDemand}]", refusal: "must be fetched whole"},
		"an unknown policy":    {spec: "files: [{uri: a, fetchPolicy: Lazy}]", refusal: "OnDemand"},
		"a negative strip":     {spec: "archives: [{uri: a, stripComponents: -1}]", refusal: "stripComponents"},
	} {
		var spec map[string]any
		require.NoError(t, yaml.Unmarshal([]byte(c.spec), &spec), about)
		object := &unstructured.Unstructured{Object: map[string]any{"spec": spec}}
		object.SetGroupVersionKind(v1alpha1.GroupVersion.WithKind("JobCache"))
		object.SetNamespace(tn.namespace)
		object.SetGenerateName("data-")
		object.SetName(c.name)
		err := cluster.api.Create(t.Context(), object, client.DryRunAll)
		if c.refusal != "" {
			assert.ErrorContains(t, err, c.refusal, about)
			continue
		}
		require.NoError(t, err, about)
		stored, err := object.MarshalJSON()
		require.NoError(t, err)
		assert.NoError(t, json.Unmarshal(stored, &v1alpha1.JobCache{}), "%s: what Go cannot read would stop the informer", about)
	}
}
