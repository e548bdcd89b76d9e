//go:build e2e

package e2e

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/hadoop"
	"github.com/jobcache/jobcache/test/s3server"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestOrdinaryS3Inputs(t *testing.T) {
	t.Parallel()
	sandbox.Connect(t)
	t.Run("a Secret from KServe and PowerShell", savedSecret)
	t.Run("a gateway with one ETag, which inflates gzip", s3Gateway)
}

func savedSecret(t *testing.T) {
	t.Parallel()
	w, server := newWorld(t), s3server.Start(t, s3server.Options{Host: sandbox.Address})
	server.MakeBucket(t, "models")
	server.Put(t, "models", "libs/a.jar", []byte("jar\n"))
	keys, utf16 := server.Secret(), []byte{0xff, 0xfe}
	for _, letter := range string(keys["AWS_SECRET_ACCESS_KEY"]) + "\r\n" {
		utf16 = append(utf16, byte(letter), 0)
	}
	// The host is in the data, so that no request goes to AWS even if the annotation is lost on the way.
	w.Create(t, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: w.ns, Name: "kserve", Annotations: map[string]string{"serving.kserve.io/s3-usehttps": "0"},
		},
		Data: map[string][]byte{
			"AWS_S3_ENDPOINT":   []byte(strings.TrimPrefix(server.URL, "http://")),
			"aws_access_key_id": keys["AWS_ACCESS_KEY_ID"], "aws_secret_access_key": utf16,
		},
	})
	secret := &v1alpha1.SecretReference{Name: "kserve"}
	glob := w.jobCache("glob", oneFile(v1alpha1.Item{URI: "s3://models/libs/*.jar", Name: "libs", SecretRef: secret}))
	assert.Contains(t, w.waitReason(glob, v1alpha1.ConditionResolved, "NotFound"), `include: ["/*.jar"]`)

	remedy := oneFile(v1alpha1.Item{URI: "s3://models/libs/", SecretRef: secret})
	remedy.Files[0].Include = []string{"/*.jar"}
	w.jobCache("libs", remedy)
	assert.Equal(t, "jar\n", w.run("reader", "libs", "cat /jobcache/libs/a.jar"))
}

func s3Gateway(t *testing.T) {
	t.Parallel()
	const etag = `"00000000000000000000000000000000-1"`
	plain := bytes.Repeat([]byte("a"), 2000)
	var stored bytes.Buffer
	packer := gzip.NewWriter(&stored)
	_, err := packer.Write(plain)
	require.NoError(t, err)
	require.NoError(t, packer.Close())

	var edits atomic.Int64
	gateway := unstartedServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		edit := edits.Load()
		note, modified := fmt.Sprintf("edit %d\n", edit), time.Unix(1_700_000_000+edit, 0).UTC()
		w.Header().Set("ETag", etag)
		switch {
		case r.URL.Query().Has("list-type"):
			const object = "<Contents><Key>%s</Key><ETag>%s</ETag><Size>%d</Size><LastModified>%s</LastModified></Contents>"
			fmt.Fprintf(w, "<ListBucketResult>"+object+object+"</ListBucketResult>",
				"run//note", etag, len(note), modified.Format(time.RFC3339),
				"run/packed", etag, stored.Len(), modified.Format(time.RFC3339))
		case r.URL.Path == "/bucket/run//note":
			http.ServeContent(w, r, "note.txt", modified, strings.NewReader(note))
		case r.URL.Path != "/bucket/run/packed":
			w.WriteHeader(http.StatusNotFound)
		case strings.Contains(r.Header.Get("Accept-Encoding"), "gzip"):
			w.Header().Set("Content-Encoding", "gzip")
			http.ServeContent(w, r, "packed.bin", modified, bytes.NewReader(stored.Bytes()))
		default:
			_, _ = w.Write(plain)
		}
	}))
	gateway.Start()

	w := newWorld(t)
	secret := w.secret("s3", map[string][]byte{"AWS_ENDPOINT_URL": []byte(gateway.URL)})
	spec := files("s3://bucket/run/", "s3://bucket/run//note")
	spec.Files[0].SecretRef, spec.Files[1].SecretRef = secret, secret
	w.jobCache("run", spec)
	const read = "cd /jobcache; cat note run/note; sha256sum <run/packed"
	assert.Equal(t, "edit 0\nedit 0\n"+sum(stored.Bytes()), w.run("first", "run", read, sandbox.At("n1")))
	edits.Add(1)
	assert.Equal(t, "edit 1\nedit 1\n"+sum(stored.Bytes()), w.run("second", "run", read, sandbox.At("n1")))
}

// openFileIsAwaited is a part of TestSourceHadoop, whose cluster it shares.
func openFileIsAwaited(t *testing.T, cluster *hadoop.Cluster) {
	w := newWorld(t)
	finish := cluster.StartWriting(t, "/logs/today", "first\n")
	secret := w.secret("hadoop", cluster.Secret(t, "alice"))
	spec := files(cluster.URI("hdfs", "/logs/"), cluster.URI("webhdfs", "/logs/today"))
	spec.Files[0].SecretRef, spec.Files[1].SecretRef = secret, secret
	w.jobCache("logs", spec)
	pod := w.waiting("is still being written", "reader", "logs", "cd /jobcache; cat logs/today today")
	finish("last\n")
	assert.Equal(t, "first\nlast\nfirst\nlast\n", w.output(pod))
}
