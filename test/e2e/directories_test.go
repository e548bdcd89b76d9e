//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/s3server"
	"github.com/jobcache/jobcache/test/sandbox"
)

// `make bench-listings` has twenty directories of a million files each.
func TestLargeDirectoriesTakeLittleMemory(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	node, onNode := w.ownNode()
	server := unstartedServer(t, &s3server.Synthetic{})
	server.Start()
	secret := w.secret("s3", map[string][]byte{"AWS_ENDPOINT_URL": []byte(server.URL)})

	spec := v1alpha1.JobCacheSpec{MaxAge: &metav1.Duration{Duration: time.Hour}}
	script, want := "cd /jobcache", ""
	for policy, dirs := range map[v1alpha1.FetchPolicy][]s3server.Directory{
		v1alpha1.OnDemand: {{Name: "a", Files: 250_000}, {Name: "b", Files: 250_000}, {Name: "c", Files: 250_000}},
		v1alpha1.Eager:    {{Name: "eager", Files: 8000}},
	} {
		for _, dir := range dirs {
			spec.Files = append(spec.Files, v1alpha1.File{Item: v1alpha1.Item{URI: dir.URI(), SecretRef: secret}, FetchPolicy: policy})
			script += fmt.Sprintf("; ls %s/batch-0003 | wc -l; cat %[1]s/%s", dir.Name, dir.Path(dir.Files-1))
			want += "2000\n" + dir.Path(dir.Files-1)
		}
	}
	w.jobCache("large", spec)
	large := w.pod("large", "large", script+"; echo", onNode)
	w.Create(t, large)

	small := s3server.Directory{Name: "small", Files: 10}
	w.jobCache("small", oneFile(v1alpha1.Item{URI: small.URI(), SecretRef: secret}))
	assert.Equal(t, "10\n", w.run("small", "small", "ls /jobcache/small/batch-0000 | wc -l", onNode))

	sandbox.EventuallyWithin(t, 4*time.Minute, "the pod of the large directories to start", func(ctx context.Context) error {
		if err := w.Client.Get(ctx, client.ObjectKeyFromObject(large), large); err != nil || large.Status.Phase != corev1.PodPending {
			return err
		}
		return fmt.Errorf("it is %s", large.Status.Phase)
	})
	assert.Equal(t, want+"\n", w.output(large))
	// Listings that are held whole take about twice these bounds.
	assert.Less(t, w.PeakMiB(t, w.Agent(t, node)), 150.0, "the agent's peak, in MiB")
	for _, controller := range w.Controllers(t) {
		assert.Less(t, w.PeakMiB(t, &controller), 200.0, "a controller's peak, in MiB")
	}
}

func TestAKeyGetsOnlyTheCachedFilesThatItMayRead(t *testing.T) {
	t.Parallel()
	sandbox.Connect(t)
	server := s3server.Start(t, s3server.Options{Host: sandbox.Address})
	server.MakeBucket(t, "team")
	for _, policy := range []v1alpha1.FetchPolicy{v1alpha1.Eager, v1alpha1.OnDemand} {
		t.Run(string(policy), func(t *testing.T) {
			t.Parallel()
			w, prefix, onNode := newWorld(t), string(policy)+"/", sandbox.At("n1")
			// The denied file is neither the first nor the largest, which a check reads anyway.
			for _, name := range []string{"agenda-for-today", "payroll", "rota"} {
				server.Put(t, "team", prefix+name, []byte(name+"\n"))
			}
			jobCache := func(name string, keys map[string][]byte, exclude ...string) *v1alpha1.JobCache {
				spec := oneFile(v1alpha1.Item{URI: "s3://team/" + prefix, Name: "dir", SecretRef: w.secret(name, keys)})
				spec.Files[0].FetchPolicy, spec.Files[0].Exclude = policy, exclude
				return w.jobCache(name, spec)
			}
			const read = "cat /jobcache/dir/*"
			jobCache("all", server.Secret())
			assert.Equal(t, "agenda-for-today\npayroll\nrota\n", w.run("all", "all", read, onNode))

			restricted := server.ReaderExcept(t, "team", prefix+"payroll")
			refused := jobCache("some", restricted)
			assert.Contains(t, w.waitReason(refused, v1alpha1.ConditionResolved, "AccessDenied"), "payroll")
			w.waiting("AccessDenied", "some", "some", read, onNode)

			jobCache("narrowed", restricted, "payroll")
			assert.Equal(t, "agenda-for-today\nrota\n", w.run("narrowed", "narrowed", read, onNode))
		})
	}
}
