package report

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/text"
)

const (
	shownJobs    = 32
	maxMessage   = 4 << 10
	shownHolders = 3
	maxItemName  = 255
)

// statusOf describes a snapshot. Times are rounded as the API stores them, so that an unchanged entry compares equal.
func statusOf(
	snapshot store.Snapshot, revisions map[string]map[string]string, conditions []metav1.Condition,
) v1alpha1.CacheEntryStatus {
	status := v1alpha1.CacheEntryStatus{
		RefCount: int32(len(snapshot.Jobs)), DiskBytes: snapshot.DiskBytes, FetchedBytes: snapshot.FetchedBytes,
		Disk: snapshot.Disk, ReadyTime: optional(snapshot.ReadyTime), EvictionTime: optional(snapshot.EvictionTime),
		Conditions: slices.Clone(conditions), HeldBy: heldBy(snapshot.Holders), Size: room.BytesText(snapshot.DiskBytes),
		Item: cmp.Or(snapshot.ItemName, text.Clip(path.Base(snapshot.Entry.URI), maxItemName)),
	}
	for _, job := range snapshot.Jobs[:min(len(snapshot.Jobs), shownJobs)] {
		status.Jobs = append(status.Jobs, v1alpha1.JobReference{
			Namespace: job.Namespace, Kind: job.Kind, Name: job.Name, ID: job.ID, Revisions: revisions[job.ID],
		})
	}
	ready := metav1.Condition{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse}
	switch snapshot.State {
	case store.Ready:
		ready.Status, ready.Reason, ready.Message = metav1.ConditionTrue, v1alpha1.ReasonCached, snapshot.Warning
		status.FetchedFrom, status.PackedBytes = v1alpha1.FetchedFromOrigin, snapshot.PackedBytes
		status.ManifestDigest = snapshot.ManifestDigest
		if snapshot.FromPeers {
			status.FetchedFrom = v1alpha1.FetchedFromPeer
		}
		status.FetchDuration = &metav1.Duration{Duration: max(0, snapshot.FetchDuration.Round(time.Millisecond))}
	case store.Fetching:
		ready.Reason, status.Size = v1alpha1.ReasonFetching, room.BytesText(snapshot.FetchedBytes)
		if size := snapshot.Entry.EagerSize(); size > 0 {
			status.Size += " of " + room.BytesText(size)
		}
	case store.Failed:
		ready.Reason, ready.Message = string(fault.ReasonOf(snapshot.Err).Public()), text.Clip(snapshot.Err.Error(), maxMessage)
	}
	meta.SetStatusCondition(&status.Conditions, ready)
	return status
}

func heldBy(namespaces []string) string {
	if more := len(namespaces) - shownHolders; more > 0 {
		return fmt.Sprintf("%s,+%d", strings.Join(namespaces[:shownHolders], ","), more)
	}
	return strings.Join(namespaces, ",")
}

// revisionsOf returns the revisions through which holds have an entry: by job id, and then by JobCache name.
func revisionsOf(holds []store.Hold) map[string]map[string]string {
	byJob := map[string]map[string]string{}
	for _, h := range holds {
		if h.Claim.JobCache == "" {
			continue
		}
		if byJob[h.Job.ID] == nil {
			byJob[h.Job.ID] = map[string]string{}
		}
		// Holds differ only while a job moves. The greater is taken so that the same holds give the same answer.
		byJob[h.Job.ID][h.Claim.JobCache] = max(byJob[h.Job.ID][h.Claim.JobCache], h.Revision.ID)
	}
	return byJob
}

func optional(at time.Time) *metav1.Time {
	if at.IsZero() {
		return nil
	}
	return &metav1.Time{Time: at.Truncate(time.Second)}
}
