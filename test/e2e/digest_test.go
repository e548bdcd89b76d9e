//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/hadoop"
	"github.com/jobcache/jobcache/test/sandbox"
)

// digestNeedsAccess is a case of TestSourceHadoop, whose cluster demands Kerberos.
func digestNeedsAccess(t *testing.T, cluster *hadoop.Cluster) {
	const read = "sha256sum </jobcache/table"
	data, onNode := noise(32, mib), sandbox.At("n1")
	cluster.Put(t, "/ledger/table", data)
	cluster.Put(t, "/ledger/copy", data)
	use := func(w *world, name, uri string, secret *v1alpha1.SecretReference) {
		w.jobCache(name, oneFile(v1alpha1.Item{URI: uri, Name: "table", SHA256: sha256Of(data), SecretRef: secret}))
	}
	alice, bob, outsider := newWorld(t), newWorld(t), newWorld(t)
	uri, keytab := cluster.URI("hdfs", "/ledger/table"), alice.secret("hadoop", cluster.Secret(t, "alice"))
	use(alice, "table", uri, keytab)
	alice.start("holds", "table", onNode)

	claim := outsider.origin.Put("table", make([]byte, len(data)))
	use(outsider, "table", claim, nil)
	pod := outsider.pod("task", "table", read, onNode)
	outsider.Create(t, pod)
	outsider.WaitFor(t, pod, "to be sent to its own server", func() error {
		if pod.Status.Phase != corev1.PodPending {
			return fmt.Errorf("%w: it started on another tenant's copy", sandbox.ErrGiveUp)
		} else if outsider.origin.Sent("table").Bytes < mib {
			return errors.New("nothing was downloaded")
		}
		return nil
	})
	outsider.WaitEvent(t, pod, "ChecksumMismatch")

	// The copy still serves a tenant who can read the file, and other paths with that digest in the same namespace.
	use(bob, "table", uri, bob.secret("hadoop", cluster.Secret(t, "bob")))
	bob.start("holds", "table", onNode)
	use(alice, "copy", cluster.URI("hdfs", "/ledger/copy"), keytab)
	assert.Equal(t, sum(data), alice.Exec(t, alice.start("holds-copy", "copy", onNode), read))
	alice.waitRefs("n1", uri, 3)
}
