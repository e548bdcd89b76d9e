package azure_test

import (
	"crypto/md5"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/azure"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/cloud"
)

func TestAgainstAzurite(t *testing.T) {
	site := cloud.NewSite(t, "127.0.0.1")
	server := site.StartAzurite()
	server.MakeContainer(t, "data")
	open := func(t *testing.T, uri string) source.Source {
		return sourcetest.MustOpen(t, azure.New, uri, server.Secret())
	}
	sourcetest.Run(t, sourcetest.Fixture{
		Put:    func(t *testing.T, path string, data []byte) { server.Put(t, "data", path, data) },
		Delete: func(t *testing.T, path string) { server.Send(t, http.MethodDelete, "data/"+path, "", nil) },
		Source: func(t *testing.T, path string) source.Source {
			return open(t, (&url.URL{Scheme: "az", Host: "data", Path: "/" + path}).String())
		},
		Directories: true,
	})

	t.Run("folders, checksums and gzip", func(t *testing.T) {
		server.Put(t, "data", "a b+c/empty", nil, "X-Ms-Meta-Hdi_isfolder", "true")
		server.Put(t, "data", "a b+c/rows", []byte("packed"), "X-Ms-Blob-Content-Encoding", "gzip")
		src := open(t, "abfss://data@team.dfs.core.windows.net/a b+c/")
		assert.Equal(t, map[string]string{"rows": "packed"}, sourcetest.MustFetch(t, src))
		for _, from := range []source.Source{src, open(t, "az://data/a b+c/rows")} {
			resolved, err := sourcetest.Resolve(t.Context(), from, sourcetest.KeepAll)
			require.NoError(t, err)
			assert.Equal(t, fmt.Sprintf("md5:%x", md5.Sum([]byte("packed"))), resolved.Blobs[0].Checksum)
		}
		for _, folder := range []string{"az://data/a b+c", "az://data/a b+c/empty"} {
			_, err := sourcetest.Fetch(t, open(t, folder))
			assert.ErrorContains(t, err, "add a /", folder)
		}
	})

	t.Run("the archive tier", func(t *testing.T) {
		server.Put(t, "data", "tiers/hot", []byte("hot"))
		server.Put(t, "data", "tiers/old", []byte("old"))
		src := open(t, "az://data/tiers/old")
		pinned, err := src.Resolve(t.Context(), sourcetest.KeepAll)
		require.NoError(t, err)
		server.Send(t, http.MethodPut, "data/tiers/old", "comp=tier", nil, "X-Ms-Access-Tier", "Archive")
		_, readErr := sourcetest.Read(t.Context(), src, pinned.Blobs[0], 0, -1)
		_, fileErr := sourcetest.Fetch(t, src)
		_, directoryErr := sourcetest.Fetch(t, open(t, "az://data/tiers/"))
		for _, err := range []error{readErr, fileErr, directoryErr} {
			assert.Equal(t, fault.AccessDenied, fault.ReasonOf(err))
			assert.Regexp(t, `"tiers/old".*rehydrate`, err)
		}
		_, err = sourcetest.Resolve(t.Context(), open(t, "az://data/tiers/"), func(path string) bool { return path != "old" })
		assert.NoError(t, err)
	})

	t.Run("a public container, in pages of two", func(t *testing.T) {
		server.MakeContainer(t, "public", "X-Ms-Blob-Public-Access", "container")
		for i := range 5 {
			server.Put(t, "public", fmt.Sprint("part ", i), []byte("rows"))
		}
		target, err := url.Parse(server.URL)
		require.NoError(t, err)
		var pages atomic.Int32
		proxy := httptest.NewServer(&httputil.ReverseProxy{Transport: site.Client.Transport, Rewrite: func(r *httputil.ProxyRequest) {
			if r.SetURL(target); r.In.URL.Query().Has("maxresults") {
				r.Out.URL.RawQuery = strings.Replace(r.In.URL.RawQuery, "maxresults=5000", "maxresults=2", 1)
				pages.Add(1)
			}
		}})
		defer proxy.Close()
		src := sourcetest.MustOpen(t, azure.New, "az://public", source.Secret{azure.EndpointKey: []byte(proxy.URL)})
		assert.Len(t, sourcetest.MustFetch(t, src), 5)
		assert.EqualValues(t, 3, pages.Load())
	})

	t.Run("credentials", func(t *testing.T) { credentials(t, site, server) })
}

func credentials(t *testing.T, site *cloud.Site, server *cloud.Azurite) {
	const uri = "wasbs://private@team.blob.core.windows.net/dir/"
	server.MakeContainer(t, "private")
	server.Put(t, "private", "dir/file", []byte("data"))
	entra := site.StartEntra(nil)
	entra.Trust("client", "hush")
	soon := time.Now().Add(time.Hour)
	sas := server.SAS("private", "rl", soon)
	principal := func(prefix, secret string) []string {
		return []string{
			prefix + "_TENANT_ID", cloud.AzureTenant, prefix + "_CLIENT_ID", "client", prefix + "_CLIENT_SECRET", secret,
			"AZURE_AUTHORITY_HOST", entra.URL + "/",
		}
	}
	coreSite := "<configuration>"
	for name, value := range map[string]string{"id": "client", "secret": "hush", "endpoint": entra.URL + "/" + cloud.AzureTenant + "/oauth2/token"} {
		coreSite += "<property><name>fs.azure.account.oauth2.client." + name + ".team.dfs.core.windows.net</name><value>" + value + "</value></property>"
	}
	for name, c := range map[string]struct {
		keys   []string
		query  string
		reason fault.Reason
		says   string
	}{
		"the CLI's key":       {keys: []string{"AZURE_STORAGE_ACCOUNT", "Team\r\n", "AZURE_STORAGE_KEY", server.Key + "\r\n"}},
		"the CSI driver's":    {keys: []string{"azurestorageaccountname", "team", "azurestorageaccountkey", server.Key}},
		"KServe's key":        {keys: []string{"AZURE_STORAGE_ACCESS_KEY", server.Key}},
		"Hadoop's key":        {keys: []string{"fs.azure.account.key.team.dfs.core.windows.net", server.Key}},
		"a signature":         {keys: []string{"AZURE_STORAGE_SAS_TOKEN", "?" + sas + "\n"}},
		"a signed URL":        {keys: []string{"AZURE_STORAGE_SAS_TOKEN", server.URL + "/private?" + sas}},
		"Hadoop's signature":  {keys: []string{"fs.azure.sas.private.team.blob.core.windows.net", sas}},
		"a connection string": {keys: []string{"AZURE_STORAGE_CONNECTION_STRING", "BlobEndpoint=" + server.URL + ";SharedAccessSignature=" + sas}},
		"in the URI":          {query: "?" + sas},
		"a principal":         {keys: principal("AZURE", "hush")},
		"KServe's principal":  {keys: principal("AZ", "hush")},
		"Hadoop's principal":  {keys: []string{"core-site.xml", coreSite + "</configuration>"}},

		"none":            {reason: fault.AccessDenied, says: "anonymous"},
		"a wrong key":     {keys: []string{"AZURE_STORAGE_KEY", "aHVzaA=="}, reason: fault.AccessDenied, says: "check the credentials"},
		"no listing":      {query: "?" + server.SAS("private", "r", soon), reason: fault.AccessDenied, says: "to read and to list"},
		"no reading":      {query: "?" + server.SAS("private", "l", soon), reason: fault.AccessDenied, says: `"dir/file"`},
		"expired":         {query: "?" + server.SAS("private", "rl", time.Now().Add(-time.Hour)), reason: fault.AccessDenied, says: "403"},
		"a wrong secret":  {keys: principal("AZURE", "hushed"), reason: fault.AccessDenied, says: `client secret provided.")`},
		"half of one":     {keys: principal("AZURE", ""), reason: fault.InvalidSpec, says: "only part"},
		"a cut signature": {keys: []string{"AZURE_STORAGE_SAS_TOKEN", "sv=2021"}, reason: fault.InvalidSpec, says: "in quotes"},
		"another account": {keys: []string{"AZURE_STORAGE_ACCOUNT", "other"}, reason: fault.InvalidSpec, says: `is for "other"`},
	} {
		secret := maps.Clone(server.Anonymous())
		for i := 0; i < len(c.keys); i += 2 {
			secret[c.keys[i]] = []byte(c.keys[i+1])
		}
		src, err := sourcetest.Open(t, azure.New, uri+c.query, secret)
		var files map[string]string
		if err == nil {
			files, err = sourcetest.Fetch(t, src)
		}
		require.Equal(t, c.reason, fault.ReasonOf(err), "%s: %v", name, err)
		if err == nil {
			assert.Equal(t, map[string]string{"file": "data"}, files, name)
			continue
		}
		assert.ErrorContains(t, err, c.says, name)
		assert.NotRegexp(t, "hush|sig=[^:]", err.Error(), name)
	}
}

func TestEachFormOfURILeadsToItsAccountOverTLS(t *testing.T) {
	const public = "https://team.blob.core.windows.net data dir/a b"
	inChina := source.Secret{"AZURE_STORAGE_CONNECTION_STRING": []byte("AccountName=team;EndpointSuffix=core.chinacloudapi.cn")}
	for uri, want := range map[string]string{
		"abfs://data@team.dfs.core.windows.net/dir/a b":  public,
		"WASB://Data@Team.Blob.Core.Windows.Net/dir/a b": public,
		"az://data@team/dir/a%20b":                       public,
		"az://team.blob.core.windows.net/data/dir/a b":   public,
		"az://data/dir/": "https://team.blob.core.chinacloudapi.cn data dir/",
		"wasbs://$web@team.z7.blob.storage.azure.net/a":   "https://team.z7.blob.storage.azure.net $web a",
		"abfss://data:hush@team.dfs.core.windows.net/dir": "does not name a container",
		"az://127.0.0.1:10000/team/data":                  "does not name a container",
		"az://data/file?download=1":                       "shared access signature",
		"az://data/?versionid=2026-01-02T03:04:05.6Z":     "one blob's versionid",
	} {
		parsed, _, err := source.ParseURI(uri, "")
		require.NoError(t, err)
		at, err := azure.Parse(parsed)
		if err != nil {
			assert.ErrorContains(t, err, want, uri)
			continue
		}
		endpoint, err := azure.Endpoint(at, inChina)
		require.NoError(t, err)
		assert.Equal(t, want, fmt.Sprint(endpoint, " ", at.Container, " ", at.Key), uri)
	}
	_, err := sourcetest.Open(t, azure.New, "az://data/file", nil)
	require.ErrorContains(t, err, "names the storage account")
	_, err = sourcetest.Open(t, azure.New, "az://data@team/file", source.Secret{"key": []byte("aHVzaA==")})
	require.ErrorContains(t, err, "no Azure credentials for this account (it has key)")
}

// Azurite has no versions, encodes no names, and sends no empty page.
func TestVersionsAndOddListings(t *testing.T) {
	const old, current = "2026-01-01T00:00:00.0000001Z", "2026-02-02T00:00:00.0000002Z"
	var newest atomic.Value
	newest.Store(old)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		switch version := query.Get("versionid"); {
		case query.Get("comp") == "list" && query.Get("marker") == "":
			fmt.Fprint(w, "\ufeff<EnumerationResults><Blobs/><NextMarker>2!a</NextMarker></EnumerationResults>")
		case query.Get("comp") == "list":
			const blob = "<Blob>%s<VersionId>%s</VersionId><Properties><Etag>%[2]s</Etag><Content-Length>%d</Content-Length>%s</Properties></Blob>"
			fmt.Fprintf(w, "<EnumerationResults><Blobs>%s%s</Blobs><NextMarker/></EnumerationResults>",
				fmt.Sprintf(blob, `<Name Encoded="true">a%EF%BF%BE</Name>`, old, len(old), ""),
				fmt.Sprintf(blob, "<Name>folder</Name>", old, 0, "<ResourceType>directory</ResourceType>"))
		default:
			if version == "" {
				version = newest.Load().(string)
			}
			w.Header().Set("ETag", `"`+version+`"`)
			w.Header().Set("X-Ms-Version-Id", version)
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader(version))
		}
	}))
	defer server.Close()
	open := func(uri string) source.Source {
		return sourcetest.MustOpen(t, azure.New, uri, source.Secret{azure.EndpointKey: []byte(server.URL)})
	}
	pinned, err := open("az://data/file").Resolve(t.Context(), sourcetest.KeepAll)
	require.NoError(t, err)
	newest.Store(current)
	got, err := sourcetest.Read(t.Context(), open("az://data/file"), pinned.Blobs[0], 0, -1)
	require.NoError(t, err)
	assert.Equal(t, old, string(got))
	assert.Equal(t, map[string]string{"": old}, sourcetest.MustFetch(t, open("az://data/file?versionId="+old)))
	assert.Equal(t, map[string]string{"a\ufffe": old}, sourcetest.MustFetch(t, open("az://data/")))
}
