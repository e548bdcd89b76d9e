package store

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func golden(t testing.TB, name string) []byte {
	data, err := os.ReadFile(filepath.Join("testdata", "v1", name))
	require.NoError(t, err)
	return data
}

// Disks outlive agents. If this fails, the change needs a new format version, not new golden files.
func TestVersionOneStaysReadable(t *testing.T) {
	const (
		entry = "/store-v1/entries/0123456789abcdef0123456789abcdef-00000000000000aa"
		hold  = "76db1f918fdd04b004e144b97b052a61"
	)
	dir := t.TempDir()
	view := dir + "/store-v1/views/" + hold + "/00000000000000bb"
	require.NoError(t, errors.Join(os.MkdirAll(view, 0o755), os.MkdirAll(dir+entry+"/meta", 0o700)))
	for path, data := range map[string][]byte{
		entry + "/footprint.json":           golden(t, "footprint.json"),
		entry + "/data/hello.txt":           []byte("hello\n"),
		"/store-v1/holds/" + hold + ".json": golden(t, "hold.json"),
	} {
		require.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(dir+path), 0o700), os.WriteFile(dir+path, data, 0o600)))
	}
	n := openNode(t, Config{Disks: ampleDisks(dir)})
	h, ok := n.Held("csi-1")
	require.True(t, ok)
	lease, err := n.try(h, failWith(errors.New("not to be run")))
	require.NoError(t, err)
	key := h.Revision.Items[0].Key
	assert.Equal(t, &Lease{ViewDir: view, Entries: []Leased{{Path: dir + entry + "/data", Key: key, Size: 131, Hit: true, Digest: "blake3:0f"}}}, lease)

	for name, loaded := range map[string]any{"footprint.json": n.entries.byKey[key].ready.footprint, "hold.json": n.holds.byID[h.ID].record} {
		written, err := json.Marshal(loaded)
		require.NoError(t, err)
		assert.JSONEq(t, string(golden(t, name)), string(written))
	}
}

func addSeeds(f *testing.F, name string) {
	whole := golden(f, name)
	f.Add(whole)
	f.Add(whole[:len(whole)/2])
	f.Add([]byte(`{"version":2}`))
	f.Add([]byte(`{"version":1,"view":"../../../../x","hold":{"id":"a"}}`))
}

func requireStable[T any](t *testing.T, value T, decode func([]byte) (T, error)) {
	first, err := json.Marshal(value)
	require.NoError(t, err)
	value, err = decode(first)
	require.NoError(t, err)
	second, err := json.Marshal(value)
	require.NoError(t, err)
	require.Equal(t, first, second)
}

func requireFileName(t *testing.T, name string) {
	require.True(t, filepath.IsLocal(name) && filepath.Base(name) == name, "%q", name)
}

func FuzzFootprint(f *testing.F) {
	addSeeds(f, "footprint.json")
	f.Fuzz(func(t *testing.T, data []byte) {
		if p, err := decodeFootprint(data); err == nil {
			requireFileName(t, string(p.Entry.Key))
			require.GreaterOrEqual(t, min(p.Size, p.TreeBytes), int64(0))
			requireStable(t, p, decodeFootprint)
		}
	})
}

func FuzzRecord(f *testing.F) {
	addSeeds(f, "hold.json")
	f.Fuzz(func(t *testing.T, data []byte) {
		if r, err := decodeRecord(data); err == nil {
			requireFileName(t, r.View)
			for i := range r.Hold.Revision.Items {
				requireFileName(t, string(keyOfName(r.Entries[i].Name)))
			}
			requireStable(t, r, decodeRecord)
		}
	})
}
