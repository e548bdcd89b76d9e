//go:build e2e

package e2e

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/s3server"
	"github.com/jobcache/jobcache/test/sandbox"
)

type bucket struct{ *s3server.Server }

func TestSourceS3(t *testing.T) {
	t.Parallel()
	sandbox.Connect(t)
	b := bucket{s3server.Start(t, s3server.Options{Host: sandbox.Address})}
	b.MakeBucket(t, "team")
	t.Run("private bytes stay in their namespace", b.privateBytes)
	t.Run("each failure has its own reason", b.reasons)
	t.Run("a directory changes", b.directoryVersions)
	t.Run("a directory on demand", b.onDemandDirectory)
}

func (b bucket) secretWith(key, value string) map[string][]byte {
	secret := b.Secret()
	secret[key] = []byte(value)
	return secret
}

func (b bucket) privateBytes(t *testing.T) {
	t.Parallel()
	const uri, read = "s3://team/payroll", "sha256sum </jobcache/payroll"
	owner, other, data, onNode := newWorld(t), newWorld(t), noise(5, mib), sandbox.At("n2")
	digest := fmt.Sprintf("%x", sha256.Sum256(data))
	b.Put(t, "team", "payroll", data)
	owner.jobCache("payroll", oneFile(v1alpha1.Item{URI: uri, SHA256: digest, SecretRef: owner.secret("s3", b.Secret())}))
	assert.Equal(t, sum(data), owner.run("task", "payroll", read, onNode))

	cases := []struct {
		name, reason string
		item         v1alpha1.Item
		pod          *corev1.Pod
	}{
		{name: "wrong-key", reason: "AccessDenied", item: v1alpha1.Item{URI: uri, SecretRef: other.secret("wrong", b.secretWith("AWS_SECRET_ACCESS_KEY", "wrong"))}},
		{name: "no-key", reason: "AccessDenied", item: v1alpha1.Item{URI: uri, SecretRef: other.secret("none", b.Anonymous())}},
		{name: "own-server", reason: "ChecksumMismatch", item: v1alpha1.Item{URI: other.origin.Put("payroll", noise(6, mib))}},
	}
	for i, c := range cases {
		c.item.SHA256 = digest
		other.jobCache(c.name, oneFile(c.item))
		cases[i].pod = other.pod(c.name, c.name, read, onNode)
		other.Create(t, cases[i].pod)
	}
	for _, c := range cases {
		assert.Contains(t, other.WaitEvent(t, c.pod, c.reason).Message, "payroll")
		other.WaitPhase(t, c.pod, corev1.PodPending)
	}
}

func (b bucket) reasons(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	b.Put(t, "team", "table", []byte("rows"))
	w.origin.Down()
	for reason, item := range map[string]v1alpha1.Item{
		"NotFound":          {URI: "s3://team/missing#table", SecretRef: w.secret("good", b.Secret())},
		"AccessDenied":      {URI: "s3://team/table", SecretRef: w.secret("bad", b.secretWith("AWS_ACCESS_KEY_ID", "nobody"))},
		"SecretNotFound":    {URI: "s3://team/table", SecretRef: &v1alpha1.SecretReference{Name: "missing"}},
		"SourceUnavailable": {URI: "s3://team/table", SecretRef: w.secret("dead", b.secretWith("AWS_ENDPOINT_URL", w.origin.URL("")))},
	} {
		jc := w.jobCache(item.SecretRef.Name, oneFile(item))
		assert.Contains(t, w.waitReason(jc, v1alpha1.ConditionResolved, reason), "table")
	}
}

// countingEndpoint returns a way to the server, and a function that says what it has sent of each object since the last call.
func (b bucket) countingEndpoint(t *testing.T) (endpoint string, takeCounts func() map[string]int64) {
	target, err := url.Parse(b.URL)
	require.NoError(t, err)
	var mu sync.Mutex
	sent := map[string]int64{}
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = &http.Transport{}
	proxy.ModifyResponse = func(resp *http.Response) error {
		mu.Lock()
		defer mu.Unlock()
		// A check of the source may read one byte, to prove access.
		if resp.Request.Method == http.MethodGet && resp.Header.Get("ETag") != "" && resp.ContentLength > 1 {
			sent[path.Base(resp.Request.URL.Path)] += resp.ContentLength
		}
		return nil
	}
	server := unstartedServer(t, proxy)
	server.Start()
	return server.URL, func() (counts map[string]int64) {
		mu.Lock()
		defer mu.Unlock()
		counts, sent = sent, map[string]int64{}
		return counts
	}
}

func (b bucket) directoryVersions(t *testing.T) {
	t.Parallel()
	const read = "cd /jobcache/events; grep -r '' * | sort"
	w := newWorld(t)
	put := func(name, line string) { b.Put(t, "team", "events/"+name, []byte(line+"\n")) }
	put("same.csv", "kept")
	put("day/edited.csv", "old")
	put("day/notes.txt", "not included")
	put("tmp/draft.csv", "excluded")
	endpoint, takeCounts := b.countingEndpoint(t)
	spec := oneFile(v1alpha1.Item{URI: "s3://team/events/", SecretRef: w.secret("s3", b.secretWith("AWS_ENDPOINT_URL", endpoint))})
	spec.Files[0].Include, spec.Files[0].Exclude = []string{"*.csv"}, []string{"tmp/"}
	w.jobCache("events", spec)

	const pinned = "day/edited.csv:old\nsame.csv:kept\n"
	assert.Equal(t, pinned, w.run("first", "events", read, inJob("old"), sandbox.At("n1")))
	put("added.csv", "added")
	w.purge(w.waitRefs("n1", spec.Files[0].URI, 0).Spec.URI, "n1") // or n2 would not ask the source
	assert.Equal(t, pinned, w.run("second", "events", read, inJob("old"), sandbox.At("n2")))

	put("day/edited.csv", "new")
	takeCounts()
	assert.Equal(t, "added.csv:added\nday/edited.csv:new\nsame.csv:kept\n", w.run("third", "events", read, sandbox.At("n2")))
	assert.Equal(t, map[string]int64{"added.csv": 6, "edited.csv": 4}, takeCounts())
}
