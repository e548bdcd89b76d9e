package localize

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/metrics"
	"github.com/jobcache/jobcache/agent/mount"
	"github.com/jobcache/jobcache/agent/ondemand"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/need"
)

// node is a Localizer with a real store and real mounts. It plays the broker and the source too.
// Its tests run in a synctest bubble.
type node struct {
	*Localizer
	t      *testing.T
	volume Volume

	mu sync.Mutex
	// version is the pinned one, and fetched what a fill of it does. brokerErr fails every call.
	version   string
	fetched   func(version string) error
	brokerErr error
	// moveTo, if set, is the version to which a failure moves the job.
	moveTo  string
	commits []string
	// edit, if set, changes each assignment.
	edit func(*brokerapi.Assignment)
}

func inBubble(t *testing.T, test func(t *testing.T, n *node)) {
	need.Root(t)
	synctest.Test(t, func(t *testing.T) {
		cache, err := store.Open(store.Config{Disks: []store.Disk{{Path: t.TempDir(), Capacity: amount.Bytes(1 << 20)}}})
		require.NoError(t, err)
		n := &node{t: t, version: "1", fetched: func(string) error { return nil }}
		n.volume = Volume{ID: "volume", Target: t.TempDir() + "/mount", Claim: brokerapi.Claim{Namespace: "team", JobCache: "data"}}
		n.Localizer = &Localizer{
			Store: cache, Broker: n, Fill: func(brokerapi.Claim) store.FillFunc { return n.fill },
			OnDemand: &ondemand.Service{}, Metrics: metrics.New(prometheus.NewRegistry(), cache.Stats),
		}
		defer func() { assert.NoError(t, errors.Join(mount.Detach(n.volume.Target), cache.Close())) }()
		test(t, n)
	})
}

func (n *node) set(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
}

func (n *node) fill(_ context.Context, entry content.Entry, staging *store.Staging) (store.Result, error) {
	var fetched func(string) error
	n.set(func() { fetched = n.fetched })
	return store.Result{}, cmp.Or(fetched(entry.Version), os.WriteFile(staging.DataPath(), []byte(entry.Version), content.FileMode))
}

func (n *node) Wanted(context.Context, brokerapi.Claim) (err error) {
	n.set(func() { err = n.brokerErr })
	return err
}

func (n *node) Assign(_ context.Context, request brokerapi.AssignmentRequest) (brokerapi.Assignment, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if request.Failure != nil && request.Failure.Serial == n.version {
		n.version = cmp.Or(n.moveTo, n.version)
	}
	entry := content.Entry{Key: content.KeyOf(n.version), Kind: content.File, Size: 1, Version: n.version}
	assignment := brokerapi.Assignment{
		Serial: n.version, MustCommit: true, Remedy: "Roll it out anew.", Job: content.Job{ID: "job", Namespace: "team"},
		Revision: content.Revision{ID: n.version, Retention: time.Hour, Items: []content.Item{{Name: "item", Entry: entry}}},
	}
	if n.edit != nil {
		n.edit(&assignment)
	}
	return assignment, n.brokerErr
}

func (n *node) CommitPin(_ context.Context, request brokerapi.CommitPinRequest) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if request.Serial != n.version {
		return fault.New(brokerapi.Superseded, "the job has moved")
	}
	n.commits = append(n.commits, request.Serial)
	return n.brokerErr
}

// publish makes one of kubelet's calls, and returns how long that took.
func (n *node) publish() (time.Duration, error) {
	ctx, cancel := context.WithTimeout(n.t.Context(), 2*time.Minute)
	defer cancel()
	start := time.Now()
	err := n.Publish(ctx, n.volume)
	return time.Since(start), err
}

func (n *node) requirePublishes(version string) time.Duration {
	n.t.Helper()
	took, err := n.publish()
	require.NoError(n.t, err)
	data, err := os.ReadFile(n.volume.Target + "/item")
	require.NoError(n.t, err)
	require.Equal(n.t, version, string(data))
	return took
}

func failing(reason fault.Reason) func(string) error {
	return func(string) error { return fault.New(reason, "it fails") }
}

func taking(duration time.Duration) func(string) error {
	return func(string) error { time.Sleep(duration); return nil }
}

var errControllerDown = fault.New(fault.ControllerUnavailable, "the controller is down")

func TestPublishAndUnpublishCanBeRepeated(t *testing.T) {
	inBubble(t, func(t *testing.T, n *node) {
		n.requirePublishes("1")
		n.requirePublishes("1")
		assert.Equal(t, []string{"1"}, n.commits)
		assert.ErrorIs(t, os.WriteFile(n.volume.Target+"/item", nil, 0), unix.EROFS)
		for range 2 {
			require.NoError(t, n.Unpublish(n.volume.ID, n.volume.Target))
			assert.NoDirExists(t, n.volume.Target)
			assert.Empty(t, n.Store.Holds())
		}
	})
}

func TestAFailureIsReportedOnceAndThenWaitedOut(t *testing.T) {
	inBubble(t, func(t *testing.T, n *node) {
		n.fetched = failing(fault.SourceChanged)
		took, err := n.publish()
		assert.EqualError(t, err, "item: it fails. Roll it out anew.")
		assert.Zero(t, took)

		time.AfterFunc(10*time.Second, func() { n.set(func() { n.fetched = taking(0) }) })
		assert.Less(t, n.requirePublishes("1"), 30*time.Second)
	})
}

func TestFailuresThatOftenPassAreReportedOnlyIfTheyLast(t *testing.T) {
	inBubble(t, func(t *testing.T, n *node) {
		n.brokerErr = errControllerDown
		took, err := n.publish()
		assert.Equal(t, fault.Internal, fault.ReasonOf(err).Public())
		assert.Equal(t, 10*time.Second, took)

		n.brokerErr, n.fetched = nil, failing(fault.NoSpace)
		took, err = n.publish()
		assert.Equal(t, fault.NoSpace, fault.ReasonOf(err))
		assert.GreaterOrEqual(t, took, 5*time.Second)
	})
}

func TestAPodDoesNotHearOfAFailureThatMovesItsJob(t *testing.T) {
	inBubble(t, func(_ *testing.T, n *node) {
		n.moveTo = "2"
		n.fetched = func(version string) error {
			if version == "1" {
				return fault.New(fault.SourceChanged, "it is gone")
			}
			return nil
		}
		n.requirePublishes("2")
	})
}

func TestAJobThatMovesDuringADownloadNeverGetsTheOldBytes(t *testing.T) {
	inBubble(t, func(t *testing.T, n *node) {
		n.fetched = taking(time.Second)
		time.AfterFunc(time.Second/2, func() { n.set(func() { n.version = "2" }) })
		n.requirePublishes("2")
		assert.Equal(t, []string{"2"}, n.commits)
	})
}

func TestADownloadOutlastsKubeletsCall(t *testing.T) {
	inBubble(t, func(t *testing.T, n *node) {
		n.fetched = taking(3 * time.Minute)
		time.AfterFunc(time.Second, func() { assert.ErrorIs(t, n.Unpublish(n.volume.ID, n.volume.Target), ErrBusy) })
		_, err := n.publish()
		assert.ErrorContains(t, err, `item "item" is being fetched`)
		assert.Equal(t, time.Minute, n.requirePublishes("1"))
	})
}

func TestAPodThatIsDeletedWhileItWaitsLeavesNoHold(t *testing.T) {
	inBubble(t, func(t *testing.T, n *node) {
		n.fetched = taking(time.Minute)
		time.AfterFunc(5*time.Second, func() { n.set(func() { n.brokerErr = fault.New(brokerapi.ClaimEnded, "it is gone") }) })
		took, err := n.publish()
		assert.Equal(t, brokerapi.ClaimEnded, fault.ReasonOf(err))
		assert.Equal(t, 6*time.Second, took)
		assert.Empty(t, n.Store.Holds())
	})
}

func TestAVolumeIsMountedAgainWithNoController(t *testing.T) {
	inBubble(t, func(t *testing.T, n *node) {
		n.requirePublishes("1")
		require.NoError(t, mount.Detach(n.volume.Target)) // as in a reboot
		n.version, n.brokerErr = "2", errControllerDown
		n.requirePublishes("1")
	})
}

func TestAPodWithAUserNamespaceOnAnOldKernel(t *testing.T) {
	inBubble(t, func(t *testing.T, n *node) {
		n.edit = func(a *brokerapi.Assignment) { a.UserNamespace, a.Revision.Items[0].OnDemand = true, true }
		_, err := n.publish()
		assert.ErrorContains(t, err, "before Linux 6.12")

		n.edit = func(a *brokerapi.Assignment) { a.UserNamespace, a.Revision.Items[0].Streaming = true, true }
		n.OnDemand.Dir = t.TempDir()
		n.requirePublishes("1")
		assert.False(t, n.Store.Holds()[0].Revision.Items[0].Streaming)
	})
}

func TestAPodWhoseShareEndsLetsGoOfItsEntries(t *testing.T) {
	inBubble(t, func(t *testing.T, n *node) {
		n.fetched = func(string) error {
			n.set(func() { n.brokerErr = fault.New(fault.NotShared, "it is not shared") })
			return nil
		}
		_, err := n.publish()
		assert.Equal(t, fault.NotFound, fault.ReasonOf(err).Public())
		assert.Empty(t, n.Store.Holds())
	})
}
