package source

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
)

var typedURIs = []struct{ raw, base, want, fragment, name string }{
	{raw: "https://example.org/env.tar.gz#env", want: "https://example.org/env.tar.gz", fragment: "env", name: "env.tar.gz"},
	{raw: " HTTPS://Example.ORG/Data.BIN\r\n", want: "https://example.org/Data.BIN", name: "Data.BIN"},
	{raw: "https://h/my file.txt#my name", want: "https://h/my%20file.txt", fragment: "my name", name: "my file.txt"},
	{raw: "https://h/my%20file.txt#a%20b", want: "https://h/my%20file.txt", fragment: "a b", name: "my file.txt"},
	{raw: "https://h/100%.txt", want: "https://h/100%25.txt", name: "100%.txt"},
	{raw: "https://h/a%41", want: "https://h/a%41", name: "aA"},
	{raw: "https://h/données+[1].csv", want: "https://h/donn%C3%A9es+[1].csv", name: "données+[1].csv"},
	{raw: "https://h/files/dir%2Fa b.txt", want: "https://h/files/dir%2Fa%20b.txt", name: "a b.txt"},
	{raw: "https://h/a.zip?b=2&sig=x%2fy+z/=&n=a b", want: "https://h/a.zip?b=2&sig=x%2fy+z/=&n=a%20b", name: "a.zip"},
	{raw: "https://me@corp.org:p@ss word@h/f", want: "https://me%40corp.org:p%40ss%20word@h/f", name: "f"},
	{raw: "http://[::1]:8080/f", want: "http://[::1]:8080/f", name: "f"},
	{raw: "s3://Bucket/a//b/", want: "s3://Bucket/a//b/", name: "b"},
	{raw: "s3://bucket", want: "s3://bucket", name: "bucket"},
	{raw: "hdfs:///app/x.jar", want: "hdfs:///app/x.jar", name: "x.jar"},
	{raw: "hdfs:/app/x.jar", want: "hdfs:///app/x.jar", name: "x.jar"},
	{raw: "HDFS:/app/x.jar#x", base: "hdfs://NS:8020/user/", want: "hdfs://NS:8020/app/x.jar", fragment: "x", name: "x.jar"},
	{raw: "webhdfs:///app/", base: "webhdfs://nn", want: "webhdfs://nn/app/", name: "app"},
	{raw: "webhdfs:///x", base: "hdfs://nn:8020", want: "webhdfs:///x", name: "x"},
	{raw: "hdfs://other/x", base: "hdfs://nn:8020", want: "hdfs://other/x", name: "x"},
	{raw: "s3:///x", base: "s3://b", want: "s3:///x", name: "x"},
	{raw: "hf://Owner/Repo@v1/f.json", want: "hf://Owner/Repo@v1/f.json", name: "f.json"},
	{raw: "/app/lookup.dat#lookup", base: "hdfs://NS:8020/user/", want: "hdfs://NS:8020/app/lookup.dat", fragment: "lookup", name: "lookup.dat"},
	{raw: "part:0 a.csv", base: "s3://b/my dir\n", want: "s3://b/my%20dir/part:0%20a.csv", name: "part:0 a.csv"},
	{raw: "sub/", base: "s3://b", want: "s3://b/sub/", name: "sub"},
	{raw: "../f", base: "https://h/a/b/", want: "https://h/a/f", name: "f"},
	{raw: "f", base: "https://u:p@h/c?sig=1", want: "https://u:p@h/c/f?sig=1", name: "f"},
	{raw: "//Other/f", base: "https://u:p@h/c?sig=1", want: "https://other/f", name: "f"},
	{raw: "https://other/f", base: "https://u:p@h/c?sig=1", want: "https://other/f", name: "f"},
}

func TestURIsAsUsersTypeThem(t *testing.T) {
	for _, c := range typedURIs {
		uri, fragment, err := ParseURI(c.raw, c.base)
		require.NoError(t, err, c.raw)
		assert.Equal(t, []string{c.want, c.fragment, c.name}, []string{uri.String(), fragment, DefaultName(uri)}, c.raw)
	}
}

var badURIs = []struct{ raw, base, cause string }{
	{raw: " ", cause: "names nothing"},
	{raw: "s3://?hush", cause: "names nothing"},
	{raw: "#hush", base: "s3://b/", cause: "names nothing"},
	{raw: "example.org/f?hush", cause: "no scheme"},
	{raw: "f", base: "namenode:8020/hush", cause: "baseURI has no scheme"},
	{raw: "https://h/a\nb?hush", cause: "line break"},
	{raw: "https://h:port/f?hush", cause: "malformed host or port"},
	{raw: "https://my host/f?hush", cause: "malformed host or port"},
	{raw: "https://user:hush/more@h/f", cause: "in a password write /"},
	{raw: "https://user:hush#more@h/f", cause: "in a password write /"},
	{raw: "f", base: "https://user:hush?@h/", cause: "baseURI has a malformed host"},
}

func TestBadURIsNameTheCauseAndRepeatNothing(t *testing.T) {
	for _, c := range badURIs {
		_, _, err := ParseURI(c.raw, c.base)
		requireFault(t, err, fault.InvalidSpec, c.cause)
	}
}

// requireFault also checks that err does not hold "hush", which these tests use for every credential.
func requireFault(t *testing.T, err error, reason fault.Reason, text string) {
	t.Helper()
	require.ErrorContains(t, err, text)
	require.Equal(t, reason, fault.ReasonOf(err), err)
	require.NotContains(t, err.Error(), "hush")
}

func TestRedact(t *testing.T) {
	uri, _, err := ParseURI("https://user:hush@h:8443/a b?sig=hush#name", "")
	require.NoError(t, err)
	assert.Equal(t, "https://h:8443/a%20b", Redact(uri))
}

func FuzzParseURI(f *testing.F) {
	for _, c := range typedURIs {
		f.Add(c.raw, c.base)
	}
	for _, c := range badURIs {
		f.Add(c.raw, c.base)
	}
	f.Fuzz(func(t *testing.T, raw, base string) {
		uri, _, err := ParseURI(raw, base)
		if err != nil {
			require.Equal(t, fault.InvalidSpec, fault.ReasonOf(err))
			return
		}
		require.NotEmpty(t, uri.Scheme)
		require.Equal(t, strings.ToLower(uri.Scheme), uri.Scheme)
		require.NotContains(t, DefaultName(uri), "/")

		// An agent parses what the controller spelled, and must arrive at the same object.
		again, fragment, err := ParseURI(uri.String(), "")
		require.NoError(t, err, uri)
		require.Empty(t, fragment)
		require.Equal(t, uri.String(), again.String())
		require.Equal(t, []string{uri.Host, uri.Path, uri.RawQuery}, []string{again.Host, again.Path, again.RawQuery})

		shown, _, err := ParseURI(Redact(uri), "")
		if err == nil {
			require.Nil(t, shown.User)
			require.Empty(t, shown.RawQuery)
		}
	})
}
