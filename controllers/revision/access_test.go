package revision

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/origin"
)

func TestASecretMustStillLeadToThePinnedServer(t *testing.T) {
	secretFor := func() source.Secret {
		server, err := origin.Start("127.0.0.1:0")
		require.NoError(t, err)
		t.Cleanup(server.Down)
		server.Put("bucket/a", []byte("one"))
		return source.Secret{"AWS_ENDPOINT_URL": []byte(server.URL(""))}
	}
	access, pinned := NewAccess(loopbackResolver(t)), secretFor()
	item := &Item{Location: Location{URI: "s3://bucket/a", Secret: "login"}}
	found, _ := access.resolveAgain(t.Context(), &Record{}, item, credentials{secret: pinned}) // it has no origin to agree with yet
	item.Origin = content.KeyOf(found.Origin)

	require.NoError(t, access.verifyOrigin(t.Context(), &Record{}, item, credentials{secret: pinned, version: "1"}))
	err := access.verifyOrigin(t.Context(), &Record{}, item, credentials{secret: secretFor(), version: "2"})
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err))
	assert.ErrorContains(t, err, `"login" now leads to another server`)
}

func TestASourceThatPanicsFailsOnlyItsItem(t *testing.T) {
	uri, _, err := source.ParseURI("http://127.0.0.1:0/a", "")
	require.NoError(t, err)
	withNoNetwork := &Resolver{}
	_, err = withNoNetwork.resolveSource(t.Context(), Location{}, source.Config{URI: uri})
	assert.Equal(t, fault.SourceUnavailable, fault.ReasonOf(err))
	assert.ErrorContains(t, err, "the client for its source crashed")
}
