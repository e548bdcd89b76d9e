package pin

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
)

func TestAPinRemembersOnlyItsNewestOnDemandItems(t *testing.T) {
	item := func(key string, onDemand bool) revision.Item {
		return revision.Item{Item: content.Item{Entry: content.Entry{Key: content.Key(key), URI: fmt.Sprintf("%1000s", key), OnDemand: onDemand}}}
	}
	pin := &Pin{Settled: true}
	for i := range 130 {
		pin.Former = Pinned{pin, &revision.Record{Items: []revision.Item{item("eager", false), item("same", true), item(fmt.Sprint(i), true)}}}.leftBehind()
	}
	assert.Equal(t, []revision.Item{item("same", true), item("129", true), item("128", true)}, pin.Former[:3])
	encoded, err := json.Marshal(pin.Former)
	require.NoError(t, err)
	assert.InDelta(t, maxFormerBytes, len(encoded), 2000)
}
