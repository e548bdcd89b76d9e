package controllers_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
)

func TestStatusShowsTheItems(t *testing.T) {
	tn := newTenant(t)
	tn.serve("app/look up.dat", "lookup")
	spec := files("look up.dat", "/app/look%20up.dat#alias", tn.serve("signed.bin", "s")+"?sig=x")
	spec.BaseURI = tn.origin.URL("app")
	spec.Archives = []v1alpha1.Archive{{Item: v1alpha1.Item{URI: tn.serve("env.tar.gz", "") + "#ignored", Name: "env"}}}
	jc := tn.resolved("data", spec)

	var shown []string
	for _, item := range jc.Status.Items {
		assert.NotEmpty(t, item.Version)
		shown = append(shown, fmt.Sprintf("%s %d %s", item.Name, *item.SizeBytes, item.Visibility))
	}
	assert.Equal(t, []string{"look up.dat 6 Public", "alias 6 Public", "signed.bin 1 Private", "env 0 Public"}, shown)
	assert.True(t, meta.IsStatusConditionTrue(jc.Status.Conditions, v1alpha1.ConditionResolved))
	assert.NotNil(t, jc.Status.LastCheckTime)
	assert.Contains(t, tn.awaitEvent(jc, v1alpha1.ReasonNewRevision).Note, jc.Status.Revision)
}

func TestAnUnresolvedJobCacheSaysWhy(t *testing.T) {
	tn := newTenant(t)
	good := tn.serve("good", "one")
	tn.origin.ForceStatus("locked", http.StatusForbidden)
	dead := anotherTenant(t).origin
	dead.Down()
	filtered := files(good)
	filtered.Files[0].Include = []string{"*.json"}

	cases := map[string]struct {
		spec    v1alpha1.JobCacheSpec
		reason  fault.Reason
		message string // the item, the cause and the remedy
	}{
		"collision": {files(good, good+"#GOOD"), fault.InvalidSpec, `files\[1\].*"GOOD" is also that of files\[0\].*another name`},
		"no-scheme": {files(good, "/a"), fault.InvalidSpec, `files\[1\].*no scheme.*spec.baseURI`},
		"scheme":    {files("gopher://" + deniedHost + "/a"), fault.InvalidSpec, `item "a".*"gopher" is not supported.*use one of.*https`},
		"filtered":  {filtered, fault.InvalidSpec, `item "good".*this is one file.*remove them`},
		"secret":    {withSecret("login", files(good)), fault.SecretNotFound, `item "good".*no Secret "login".*create it`},
		"missing":   {files(good, tn.origin.URL("x"), tn.origin.URL("y")), fault.NotFound, `item "x".*404.*check the URI.*2 items fail`},
		"locked":    {files(tn.origin.URL("locked")), fault.AccessDenied, `item "locked".*403.*secretRef`},
		"address":   {files("http://" + deniedHost + "/a"), fault.AddressDenied, `item "a".*sources.deny.*use another host`},
		"dead":      {files(dead.URL("a")), fault.SourceUnavailable, `item "a".*connection refused.*the server is up`},
	}
	created := map[string]*v1alpha1.JobCache{}
	for name, c := range cases {
		created[name] = tn.jobCache(name, c.spec)
	}
	for name, c := range cases {
		jc := created[name]
		ready := tn.awaitReady(jc, string(c.reason))
		resolved := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionResolved)
		for _, condition := range []metav1.Condition{ready, *resolved} {
			assert.Equal(t, metav1.ConditionFalse, condition.Status, name)
			assert.Equal(t, string(c.reason), condition.Reason, name)
			assert.Regexp(t, c.message, condition.Message, name)
		}
		assert.Empty(t, jc.Status.Revision, name)
		assert.Regexp(t, c.message, tn.awaitEvent(jc, string(c.reason)).Note, name)
		tn.remove(jc)
	}
}

func TestARepairedSourceIsNoticedWithNoJob(t *testing.T) {
	tn := newTenant(t)
	tn.origin.RequireToken("right")
	jc := tn.jobCache("data", withSecret("login", files(tn.serve("a", "one"))))
	tn.awaitReady(jc, string(fault.SecretNotFound))
	secret := tn.secret("login", map[string]string{"token": "wrong"})
	tn.awaitReady(jc, string(fault.AccessDenied))
	tn.edit(secret, func() { secret.Data["token"] = []byte("right\n") })
	tn.awaitReady(jc, v1alpha1.ReasonResolved)
}

func TestASpecTooLargeToRecordSaysSo(t *testing.T) {
	tn := newTenant(t)
	// Each byte is stored twice, and is percent-encoded as three.
	url := strings.Replace(tn.serve(strings.Repeat(" ", 2000)+"a", "one"), "%20", " ", 2000)
	var spec v1alpha1.JobCacheSpec
	for i := range 128 {
		spec.Files = append(spec.Files, files(fmt.Sprint(url, "#", i)).Files...)
	}
	jc := tn.jobCache("data", spec)
	assert.Contains(t, tn.awaitReady(jc, string(fault.InvalidSpec)).Message, "split the JobCache")
	tn.remove(jc)
}

func TestBadContentIsNotReady(t *testing.T) {
	t.Parallel()
	for _, reason := range []fault.Reason{fault.ChecksumMismatch, fault.BadArchive, fault.TooLarge} {
		t.Run(string(reason), func(t *testing.T) {
			tn := newTenant(t)
			a := tn.agent()
			jc := tn.resolved("data", files(tn.serve("a", "one")))
			entry := a.assign(tn.pod("pod", using("data"), on(a))).Revision.Items[0].Entry

			object := a.report(entry, string(reason), "the cause; the remedy")
			assert.Equal(t, `item "a": the cause; the remedy`, tn.awaitReady(jc, string(reason)).Message)
			assert.True(t, meta.IsStatusConditionTrue(jc.Status.Conditions, v1alpha1.ConditionResolved))
			assert.Equal(t, corev1.EventTypeWarning, tn.awaitEvent(jc, string(reason)).Type)

			tn.remove(object)
			tn.awaitNodes(jc, v1alpha1.NodeCounts{})
			assert.True(t, meta.IsStatusConditionFalse(jc.Status.Conditions, v1alpha1.ConditionReady), "the bytes are still the same")

			tn.serve("a", "mended")
			tn.awaitReady(jc, v1alpha1.ReasonResolved)
		})
	}
}

func (tn *tenant) awaitNodes(jc *v1alpha1.JobCache, want v1alpha1.NodeCounts) {
	tn.Helper()
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) { assert.Equal(c, want, status.NodeCounts) })
}

func TestStatusCountsNodes(t *testing.T) {
	tn := newTenant(t)
	whole, fetching, full, partial := tn.agent(), tn.agent(), tn.agent(), tn.agent()
	jc := tn.resolved("data", files(tn.serve("a", "one"), tn.serve("b", "two")))
	_, assignment := whole.start("pod", using("data"))
	first, second := assignment.Revision.Items[0].Entry, assignment.Revision.Items[1].Entry
	for _, a := range []*agent{whole, fetching, full, partial} {
		a.report(first, v1alpha1.ReasonCached, "")
	}
	whole.report(second, v1alpha1.ReasonCached, "")
	fetching.report(second, v1alpha1.ReasonFetching, "")
	full.report(second, string(fault.NoSpace), "")
	tn.awaitNodes(jc, v1alpha1.NodeCounts{Ready: 1, Fetching: 1, Failed: 1})
	assert.True(t, meta.IsStatusConditionTrue(jc.Status.Conditions, v1alpha1.ConditionReady), "one node's trouble is not the JobCache's")

	fetching.report(second, v1alpha1.ReasonCached, "")
	tn.awaitNodes(jc, v1alpha1.NodeCounts{Ready: 2, Failed: 1})

	tn.serve("b", "changed")
	whole.start("new", using("data"))
	tn.awaitNodes(jc, v1alpha1.NodeCounts{})
}

func TestStatusListsTheNewestJobs(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	jc := tn.resolved("data", files(tn.serve("a", "one")))
	pods := map[*corev1.Pod]*agent{}
	for i := range 33 {
		pods[tn.pod(fmt.Sprint("pod-", i), using("data"), on(a))] = a
	}
	assignAtOnce(t, pods)
	first := jc.Status.Revision

	// Two checks are a second apart, so the last pin is newer than those even in the API server's whole seconds.
	a.start("spacer", using("data"))
	tn.serve("a", "second")
	newest, assignment := a.start("newest", using("data"), ownedBy("Job", "newest"))
	sibling, _ := a.start("sibling", using("data"), ownedBy("Job", "newest"))
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) { assert.EqualValues(c, 35, status.JobCount) })
	require.Len(t, jc.Status.Jobs, 32)
	assert.Contains(t, jc.Status.Jobs[:2], v1alpha1.JobStatus{ID: newest.Labels[v1alpha1.LabelJobID], Kind: "Job", Name: "newest", Revision: assignment.Revision.ID})
	assert.Equal(t, first, jc.Status.Jobs[31].Revision)

	tn.remove(newest)
	tn.remove(sibling)
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) { assert.EqualValues(c, 34, status.JobCount) })
}
