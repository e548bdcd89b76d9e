package cloud

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/daemon"
	"github.com/jobcache/jobcache/test/need"
)

// AzureAccount is the name of an Azurite's storage account.
const AzureAccount = "team"

const azureVersion = "2021-12-02"

// Azurite is a running Azurite. It verifies account keys and shared access signatures. Of an access token it checks the
// audience and the times, but not the signature, and it has no roles.
type Azurite struct {
	// URL is the account's endpoint, and Key is its key in base64.
	URL, Key string

	site *Site
}

// StartAzurite runs the azurite-blob on PATH.
func (s *Site) StartAzurite() *Azurite {
	program, dir := need.Program(s.t, "azurite-blob"), s.t.TempDir()
	address, port := s.freeAddress()
	a := &Azurite{URL: "https://" + address + "/" + AzureAccount, Key: base64.StdEncoding.EncodeToString([]byte(rand.Text())), site: s}
	for name, data := range map[string][]byte{"cert.pem": s.CA, "key.pem": s.key} {
		require.NoError(s.t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
	}
	cmd := exec.Command(program, "--silent", "--disableTelemetry", "--skipApiVersionCheck", "--oauth", "basic",
		"--cert", "cert.pem", "--key", "key.pem", "--blobHost", s.host, "--blobPort", port)
	cmd.Dir, cmd.Env = dir, []string{"HOME=" + dir, "PATH=" + os.Getenv("PATH"), "AZURITE_ACCOUNTS=" + AzureAccount + ":" + a.Key}
	daemon.Run(s.t, cmd, func() bool { return s.answers(a.URL) })
	return a
}

// Anonymous returns the data of a Secret that only names the server.
func (a *Azurite) Anonymous() map[string][]byte {
	return map[string][]byte{"AZURE_STORAGE_SERVICE_ENDPOINT": []byte(a.URL), "ca.crt": a.site.CA}
}

// ConnectionString has the account's key.
func (a *Azurite) ConnectionString() string {
	return "DefaultEndpointsProtocol=https;AccountName=" + AzureAccount + ";AccountKey=" + a.Key + ";BlobEndpoint=" + a.URL + ";"
}

// Secret returns the data of a Secret that may do anything.
func (a *Azurite) Secret() map[string][]byte {
	return map[string][]byte{"AZURE_STORAGE_CONNECTION_STRING": []byte(a.ConnectionString()), "ca.crt": a.site.CA}
}

// SAS returns a signature for a container, with permissions such as "rl".
func (a *Azurite) SAS(container, permissions string, expires time.Time) string {
	key, _ := base64.StdEncoding.DecodeString(a.Key)
	expiry, mac := expires.UTC().Format(time.RFC3339), hmac.New(sha256.New, key)
	mac.Write([]byte(permissions + "\n\n" + expiry + "\n/blob/" + AzureAccount + "/" + container + "\n\n\n\n" + azureVersion + "\nc" + strings.Repeat("\n", 7)))
	return url.Values{
		"sv": {azureVersion}, "sr": {"c"}, "sp": {permissions}, "se": {expiry}, "sig": {base64.StdEncoding.EncodeToString(mac.Sum(nil))},
	}.Encode()
}

// Send makes a request about a container or a blob, with all rights. header has names and values in turns.
func (a *Azurite) Send(t testing.TB, method, path, query string, body []byte, header ...string) {
	t.Helper()
	token := entraToken("https://storage.azure.com", "admin", time.Hour)
	a.site.send(t, method, a.URL+(&url.URL{Path: "/" + path, RawQuery: query}).String(), body,
		append(header, "Authorization", "Bearer "+token, "X-Ms-Version", azureVersion)...)
}

// MakeContainer creates a container.
func (a *Azurite) MakeContainer(t testing.TB, container string, header ...string) {
	t.Helper()
	a.Send(t, http.MethodPut, container, "restype=container", nil, header...)
}

// Put creates or overwrites a block blob.
func (a *Azurite) Put(t testing.TB, container, name string, data []byte, header ...string) {
	t.Helper()
	a.Send(t, http.MethodPut, container+"/"+name, "", data, append(header, "X-Ms-Blob-Type", "BlockBlob")...)
}
