package brokerclient

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/source"
)

// No address here is dialled: the locator only asks about them.
func TestLocatorAsksLittleAndFailsClosed(t *testing.T) {
	var calls atomic.Int32
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		calls.Add(1)
		var request brokerapi.LocateRequest
		assert.NoError(t, json.NewDecoder(r.Body).Decode(&request))
		place := map[string]source.Place{"a": source.PlaceOwn, "b": source.PlaceForeign}[request.Namespace]
		assert.NoError(t, json.NewEncoder(w).Encode(brokerapi.Located{Place: place}))
	}))
	defer server.Close()
	locator := NewLocator(&Client{URL: server.URL, TokenFile: os.DevNull, CABundle: func(context.Context) ([]byte, error) {
		return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), nil
	}})
	locate := func(namespace, address string) source.Place {
		tenant := source.Tenant{Namespace: namespace, Ranges: []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16")}}
		place, err := locator.Locate(t.Context(), tenant, netip.MustParseAddr(address))
		require.Equal(t, place == "", err != nil, err)
		return place
	}

	assert.Equal(t, source.PlaceOpen, locate("a", "192.0.2.1"))
	assert.Zero(t, calls.Load(), "a public address outside the ranges costs no call")
	assert.Equal(t, source.PlaceOwn, locate("a", "10.1.0.1"))
	assert.Equal(t, source.PlaceForeign, locate("b", "10.1.0.1"), "one tenant's answer is not another's")
	assert.Equal(t, source.PlaceForeign, locate("b", "10.2.0.1"), "the ranges may be old")

	server.Close()
	locator.places.Add("a 10.1.0.1", knownPlace{place: source.PlaceOwn}) // as if asked long ago
	assert.Equal(t, source.PlaceOwn, locate("a", "10.1.0.1"))
	assert.Equal(t, source.PlaceOpen, locate("a", "10.3.0.1"))
	assert.Empty(t, locate("a", "10.1.0.2"))
	assert.Empty(t, locate("c", "10.1.0.1"))
}
