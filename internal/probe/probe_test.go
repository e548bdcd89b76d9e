package probe

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheReaderFindsEachFault(t *testing.T) {
	served := func(seed string) []byte {
		response := httptest.NewRecorder()
		Handler().ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/"+seed+"/"+File, nil))
		return response.Body.Bytes()
	}
	for want, data := range map[string][]byte{
		"other bytes": served("another"), "has other bytes": served("seed")[1:], "is writable": served("seed"), "no such file": nil,
	} {
		path := filepath.Join(t.TempDir(), File)
		if data != nil {
			require.NoError(t, os.WriteFile(path, data, 0o755))
		}
		assert.Contains(t, Read("seed", []string{path})[File], want)
	}
}
