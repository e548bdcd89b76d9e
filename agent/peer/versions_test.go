package peer_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/hub"
)

func TestAllVersionsThatShareADamagedFileAreWithheldAndTheirPodsTold(t *testing.T) {
	w := newWorld(t, calm)
	source, n := hub.Start(t, hub.Options{}), w.node(scrubbing)
	weights := noise(31, 2*piece)
	var entries []content.Entry
	var path string
	for _, config := range []string{"old", "new"} {
		source.Commit("owner/model", "main", files{"weights": weights, "config": []byte(config)})
		entry := w.pin(content.Entry{Kind: content.Directory, Lineage: "model"}, "hf://owner/model", source.Secret(""))
		path = n.get(entry) + "/weights"
		entries = append(entries, entry)
		w.broker.Refuse(entry.Key, fault.New(fault.ControllerUnavailable, "down"))
	}

	w.rot(path, 5)
	require.Eventually(t, func() bool { return len(w.broker.Damage()) > 0 }, patience, 100*time.Microsecond)
	for _, entry := range entries {
		_, served := n.Store.Files(entry.Key)
		assert.False(t, served)
	}
	for _, entry := range entries {
		w.broker.Refuse(entry.Key, nil)
	}
	w.until("both pods to be told twice", func() bool { return len(w.broker.Damage()) == 4 })
	w.requireFile(path, weights)
}
