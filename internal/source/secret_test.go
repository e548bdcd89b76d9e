package source_test

import (
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
	"k8s.io/client-go/util/cert"

	"github.com/jobcache/jobcache/internal/source"
)

// savedForms returns a text as editors and shells write it to a file.
func savedForms(t *testing.T, text string) map[string]string {
	windows := strings.ReplaceAll(text+"\n", "\n", "\r\n")
	utf16 := func(order unicode.Endianness) string {
		encoded, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(windows)
		require.NoError(t, err)
		return encoded
	}
	return map[string]string{
		"echo": text + "\n", "CRLF": windows, "CR": strings.ReplaceAll(text, "\n", "\r"), "BOM": "\ufeff" + windows,
		"PowerShell": utf16(unicode.LittleEndian), "UTF-16BE": utf16(unicode.BigEndian),
	}
}

func TestSecretValuesAsSaved(t *testing.T) {
	for _, want := range []string{"pässword", "two\nlines"} {
		for form, saved := range savedForms(t, want) {
			assert.Equal(t, want, source.Secret{"token": []byte(saved)}.Text("token"), form)
		}
	}
	const latin1 = "p\xe4ssword"
	assert.Equal(t, latin1, source.Secret{"password": []byte(latin1)}.Text("password"), "a server compares bytes")
}

func TestLinesOfJoinedFiles(t *testing.T) {
	secret := source.Secret{"query": []byte("\ufeffa=1\r\n\r\n\ufeffb=2")}
	assert.Equal(t, []string{"a=1", "", "b=2"}, secret.Lines("query"))
}

func TestSecretKeysAsSpelt(t *testing.T) {
	for _, key := range []string{"aws_access_key_id", "Aws_Access_Key_Id", "aws-access-key-id", "awsAccessKeyId"} {
		assert.Equal(t, "id", source.Secret{key: []byte("id")}.Text("AWS_ACCESS_KEY_ID"), key)
	}
	both := source.Secret{"hf_token": []byte("folded"), "token": []byte("exact"), "PASSWORD": []byte("set"), "password": nil}
	assert.Equal(t, "exact", both.Text("HF_TOKEN", "token"))
	assert.Equal(t, "set", both.Text("password"))
}

func TestSecretFlagsAsTyped(t *testing.T) {
	for typed, want := range map[string]bool{"tRUE\r\n": true, "yes": true, "On": true, "1": true, "No": false, "off": false, "0": false} {
		got, err := source.Secret{"flag": []byte(typed)}.Flag("flag", !want)
		require.NoError(t, err, typed)
		assert.Equal(t, want, got, typed)
	}
}

func TestCABundlesAsSaved(t *testing.T) {
	server := httptest.NewTLSServer(http.NotFoundHandler())
	defer server.Close()
	wanted := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	generated, _, err := cert.GenerateSelfSignedCertKey("other.test", nil, nil)
	require.NoError(t, err)
	other := string(generated)

	forms := savedForms(t, other+wanted)
	forms["joined with no line break"] = strings.TrimSpace(other) + wanted
	forms["joined with BOMs"] = "\ufeff" + other + "\ufeff" + wanted
	forms["indented"] = strings.ReplaceAll("\n"+other+wanted, "\n", "\n    ")
	forms["on one line"] = strings.ReplaceAll(other+wanted, "\n", " ")
	for form, bundle := range forms {
		for where, places := range map[string][2][]byte{"Secret": {nil, []byte(bundle)}, "chart": {[]byte(bundle), nil}} {
			t.Run(form+" in the "+where, func(t *testing.T) {
				network, err := source.NewNetwork(source.Policy{Allow: []string{"127.0.0.1"}, CABundle: places[0]})
				require.NoError(t, err)
				client, err := network.Client(places[1])
				require.NoError(t, err)
				defer client.CloseIdleConnections()
				resp, err := client.Get(server.URL)
				require.NoError(t, err)
				require.NoError(t, resp.Body.Close())
			})
		}
	}
}
