package submit

import (
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/plugin/generic"
)

func TestADigestInAListStaysInTheURI(t *testing.T) {
	digest := "#sha256=" + strings.Repeat("ab", 32)
	var options generic.Options
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	options.AddFlags(flags)
	require.NoError(t, flags.Parse([]string{"--files", "https://example.org/a.whl" + digest + "&egg=a,https://example.org/b/" + digest + "&env"}))
	cache, err := options.Cache(nil)
	require.NoError(t, err)
	plan, err := makePlan(t.Context(), Options{}, cache)
	require.NoError(t, err)
	assert.Equal(t, []v1alpha1.File{
		{Item: v1alpha1.Item{URI: "https://example.org/a.whl" + digest}},
		{Item: v1alpha1.Item{URI: "https://example.org/b/" + digest, Name: "env"}},
	}, plan.spec.Files)
}
