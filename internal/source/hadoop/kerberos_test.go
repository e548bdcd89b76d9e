package hadoop_test

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"encoding/base64"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jcmturner/gokrb5/v8/iana/etypeID"
	"github.com/jcmturner/gokrb5/v8/keytab"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/hadoop"
)

func TestKerberos(t *testing.T) {
	t.Parallel()
	cluster := hadoop.Start(t, hadoop.Options{Mode: hadoop.Kerberos, Properties: map[string]string{
		"dfs.blocksize": blockSize, "dfs.ls.limit": "3", "hadoop.rpc.protection": "privacy",
		"dfs.data.transfer.protection": "privacy,authentication", "dfs.encrypt.data.transfer.cipher.suites": "AES/CTR/NoPadding",
	}})
	for _, v := range []view{{cluster, "hdfs"}, {cluster, "swebhdfs"}} {
		t.Run(v.scheme, func(t *testing.T) {
			t.Run("contract", v.contract)
			t.Run("permissions", v.permissions)
			t.Run("logins", v.logins)
			t.Run("open files", v.openFiles)
		})
	}
	t.Run("tokens", view{cluster, "webhdfs"}.tokens)
	t.Run("encryption zone", view{cluster, "hdfs"}.encryptionZone)
}

var (
	kdcLine   = regexp.MustCompile(`kdc = .*`)
	principal = regexp.MustCompile(`hdfs/[\w.-]+@`)
)

func (v view) logins(t *testing.T) {
	data, uri, alice := []byte("hello"), v.uri("login"), v.Secret(t, "alice")
	v.Put(t, v.path("login"), data)
	conf := string(alice["krb5.conf"])
	withKDC := func(lines string) source.Secret {
		return with(alice, "krb5.conf", kdcLine.ReplaceAllString(conf, lines))
	}
	for _, secret := range []source.Secret{
		with(alice, "principal", ""),
		with(alice, "principal", "alice\n", "krb5.conf", "\uFEFF"+strings.ReplaceAll(conf, "\n", "\r\n")),
		with(alice, "hdfs-site.xml", principal.ReplaceAllString(string(alice["hdfs-site.xml"]), "hdfs/_HOST@")),
		withKDC("kdc = " + deadAddress(t) + "\n$0"),
	} {
		requireFile(t, data, uri, secret)
	}

	stranger := bytes.ReplaceAll(v.Secret(t, "bob")["keytab"], []byte("bob"), []byte("eve"))
	assertRefusal(t, uri, with(alice, "principal", "eve", "keytab", string(stranger)), fault.AccessDenied, "Kerberos refused eve")
	assertRefusal(t, uri, with(alice, "principal", "bob"), fault.AccessDenied, "no key for its principal")
	assertRefusal(t, uri, with(alice, "keytab", "BQIAAAA="), fault.AccessDenied, "not a keytab")
	assertRefusal(t, uri, with(alice, "keytab", string(staleKeytab(t))), fault.AccessDenied, "keytab is current")
	assertRefusal(t, uri, with(alice, "krb5.conf", ""), fault.InvalidSpec, "no krb5.conf")
	assertRefusal(t, uri, with(nil, "HADOOP_USER_NAME", "hdfs", "ca.crt", string(alice["ca.crt"])), fault.AccessDenied, "demands Kerberos")
	assertRefusal(t, uri, withKDC("kdc = "+deadAddress(t)), fault.SourceUnavailable, "cannot reach the KDC")
	assertRefusal(t, uri, withKDC("kdc = "+listen(t, "127.0.0.2").Addr().String()), fault.AddressDenied, "KDC")
	if v.scheme == "swebhdfs" {
		assertRefusal(t, uri, with(alice, "ca.crt", ""), fault.SourceUnavailable, "ca.crt")
	}
}

func staleKeytab(t *testing.T) []byte {
	t.Helper()
	keys := keytab.New()
	require.NoError(t, keys.AddEntry("alice", "EXAMPLE.COM", "an old password", time.Now(), 1, etypeID.AES128_CTS_HMAC_SHA1_96))
	data, err := keys.Marshal()
	require.NoError(t, err)
	return data
}

func (v view) tokens(t *testing.T) {
	data, uri := []byte("by token"), v.uri("token")
	v.Put(t, v.path("token"), data)
	token := v.DelegationToken(t)
	requireFile(t, data, uri, with(nil, "token", token+"\n"))
	assertRefusal(t, uri, with(nil, "token", token[:20]+strings.ToLower(token[20:])), fault.AccessDenied, "token")

	before := v.DelegationTokens(t)
	src, resolved := pin(t, uri, v.Secret(t, "alice"))
	for offset := range int64(3) {
		got, err := sourcetest.Read(t.Context(), src, resolved.Blobs[0], offset, -1)
		require.NoError(t, err)
		assert.Equal(t, data[offset:], got)
	}
	assert.Equal(t, before+1, v.DelegationTokens(t), "one token serves every range")
	require.NoError(t, src.Close())
	assert.Eventually(t, func() bool { return v.DelegationTokens(t) == before }, time.Minute, 20*time.Millisecond)
}

// decryptKey is the one call of a KMS that a reader makes, for a zone whose key is all zeros.
func decryptKey(w http.ResponseWriter, r *http.Request) {
	var request struct{ IV, Material string }
	_ = json.NewDecoder(r.Body).Decode(&request) // A bad request gives a wrong key, which the test sees.
	decode := func(text string) []byte {
		data, _ := base64.RawURLEncoding.DecodeString(strings.NewReplacer("+", "-", "/", "_", "=", "").Replace(text))
		return data
	}
	iv, key := decode(request.IV), decode(request.Material)
	for i := range iv {
		iv[i] ^= 0xff
	}
	zone, _ := aes.NewCipher(make([]byte, 16))
	cipher.NewCTR(zone, iv).XORKeyStream(key, key)
	_ = json.NewEncoder(w).Encode(map[string]string{"material": base64.RawURLEncoding.EncodeToString(key)})
}

func (v view) encryptionZone(t *testing.T) {
	var refusing atomic.Bool
	kms := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if refusing.Load() {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		decryptKey(w, r)
	}))
	defer kms.Close()
	data, alice := sourcetest.Bytes(6, 3<<19), v.Secret(t, "alice")
	v.Mkdir(t, v.path("zone"))
	v.Encrypt(t, v.path("zone"), "kms://http@"+kms.Listener.Addr().String()+"/kms")
	v.Put(t, v.path("zone/file"), data)

	assert.True(t, requireFile(t, data, v.uri("zone/file"), alice).Private, "its mode is 644")
	src, dir := pin(t, v.uri("zone"), alice)
	assert.True(t, dir.Private)
	got, err := sourcetest.Read(t.Context(), src, dir.Blobs[0], 1<<20-7, 100)
	require.NoError(t, err)
	assert.Equal(t, data[1<<20-7:][:100], got)
	// With no file kept, no DataNode asks this KMS for what it cannot do.
	web, err := build(t, v.URI("webhdfs", v.path("zone")), alice)
	require.NoError(t, err)
	dir, err = sourcetest.Resolve(t.Context(), web, func(string) bool { return false })
	require.NoError(t, err)
	assert.True(t, dir.Private)

	refusing.Store(true)
	assertRefusal(t, v.uri("zone/file"), alice, fault.AccessDenied, "KMS")
	kms.Close()
	assertRefusal(t, v.uri("zone/file"), alice, fault.SourceUnavailable, "KMS")
}
