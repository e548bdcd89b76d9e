// Package status writes each JobCache's status and events, and checks its sources when no new job has done so.
package status

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/dustin/go-humanize"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/entryobject"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/inventory"
	"github.com/jobcache/jobcache/internal/text"
)

const maxMessage = 8 << 10

// Writer writes statuses. It is used by the checks on every replica, and by the Reconciler on the leader.
type Writer struct {
	Client    kube.Client
	Revisions *revision.Store
	Events    events.EventRecorder
}

// Report records the outcome of a check.
func (w *Writer) Report(ctx context.Context, outcome revision.Outcome) {
	if outcome.Record != nil && outcome.Unchecked != nil {
		w.event(outcome.JobCache, corev1.EventTypeWarning, string(fault.SourceUnavailable),
			fmt.Sprintf("Revision %s keeps the last known version of an item that could not be checked: %v",
				outcome.Record.ID, outcome.Unchecked))
	}
	jc := outcome.JobCache.DeepCopy()
	err := retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		if jc == nil {
			jc = &v1alpha1.JobCache{}
			if err := w.Client.Live.Get(ctx, client.ObjectKeyFromObject(outcome.JobCache), jc); err != nil {
				return err
			}
		}
		defer func() { jc = nil }() // A retry must read the JobCache again.
		if isOutdated(jc, outcome) {
			return nil
		}
		before := jc.Status.DeepCopy()
		applyOutcome(jc, outcome)
		record := outcome.Record
		if record == nil && jc.Status.Revision != "" {
			var err error
			record, err = w.Revisions.Load(ctx, client.ObjectKeyFromObject(jc), jc.Status.Revision)
			if err != nil {
				return err
			}
		}
		return w.write(ctx, jc, before, record)
	})
	if client.IgnoreNotFound(err) != nil {
		log.FromContext(ctx).Error(err, "Could not write the result of a check to the status",
			"namespace", outcome.JobCache.Namespace, "jobCache", outcome.JobCache.Name)
	}
}

// isOutdated reports whether the JobCache was edited, or checked again by another replica, after the outcome's check
// began.
func isOutdated(jc *v1alpha1.JobCache, outcome revision.Outcome) bool {
	if outcome.LastSeen != nil && jc.Status.Revision != outcome.JobCache.Status.Revision {
		return true // The check fell back on a revision that is no longer the latest.
	}
	if jc.UID != outcome.JobCache.UID || jc.Generation != outcome.JobCache.Generation {
		return true
	}
	last := jc.Status.LastCheckTime
	return jc.ResourceVersion != outcome.JobCache.ResourceVersion && jc.Status.ObservedGeneration == jc.Generation &&
		last != nil && last.After(outcome.Started)
}

func applyOutcome(jc *v1alpha1.JobCache, outcome revision.Outcome) {
	status := &jc.Status
	if outcome.Record != nil && outcome.Record.ID != status.Revision {
		// The Prefetched condition described the previous revision.
		meta.RemoveStatusCondition(&status.Conditions, v1alpha1.ConditionPrefetched)
	}
	status.ObservedGeneration = jc.Generation
	status.LastCheckTime = &metav1.Time{Time: outcome.Started.Truncate(time.Second)}
	if outcome.Record != nil {
		status.Revision, status.Items = outcome.Record.ID, itemsOf(outcome.Record)
		setCondition(jc, v1alpha1.ConditionResolved, true, v1alpha1.ReasonResolved, "Each item is pinned to a version.")
	} else {
		if outcome.LastSeen == nil {
			// The source refused the item. Forget the revision, so that a later outage cannot fall back on it.
			status.Revision, status.Items = "", nil
		}
		setCondition(jc, v1alpha1.ConditionResolved, false, string(fault.ReasonOf(outcome.Err)), outcome.Err.Error())
	}
	for i := range status.Items {
		item := &status.Items[i]
		item.LastSeenTime = nil
		if seen, earlier := outcome.LastSeen[item.Name]; earlier {
			item.LastSeenTime = &metav1.Time{Time: seen}
		}
	}
}

func itemsOf(record *revision.Record) (items []v1alpha1.ItemStatus) {
	for _, item := range record.Items {
		shown := v1alpha1.ItemStatus{
			Name: item.Name, Version: item.Version, Visibility: entryobject.Visibility(item.Entry),
		}
		if item.Size != content.UnknownSize {
			shown.SizeBytes = &item.Size
		}
		items = append(items, shown)
	}
	return items
}

// write fills in the fields that come from pins and CacheEntries, and stores the status if it differs from before.
// record is the record of jc.Status.Revision, or nil if there is none.
func (w *Writer) write(
	ctx context.Context, jc *v1alpha1.JobCache, before *v1alpha1.JobCacheStatus, record *revision.Record,
) error {
	serial, err := w.setJobs(ctx, jc)
	if err != nil {
		return err
	}
	var nodes inventory.Inventory
	if record != nil {
		items := record.Revision(serial).Items
		if nodes, err = inventory.Collect(ctx, w.Client, items); err != nil {
			return err
		}
		setKeys(jc.Status.Items, items)
	}
	jc.Status.NodeCounts, jc.Status.Size = nodes.Counts(), sizeOf(jc.Status.Items)
	setReady(jc, before, nodes)
	if equality.Semantic.DeepEqual(before, &jc.Status) {
		return nil
	}
	if err := w.Client.Status().Update(ctx, jc); err != nil {
		return err
	}
	w.emitEvents(jc, before, record)
	return nil
}

func sizeOf(items []v1alpha1.ItemStatus) string {
	if len(items) == 0 {
		return ""
	}
	var total int64
	var more string
	for _, item := range items {
		if item.SizeBytes == nil {
			more = "+"
		} else {
			total += min(*item.SizeBytes, amount.Unlimited)
		}
	}
	return humanize.IBytes(uint64(total)) + more
}

func setKeys(shown []v1alpha1.ItemStatus, items []content.Item) {
	for i := range min(len(shown), len(items)) {
		shown[i].Keys = []string{string(items[i].Key)}
		if items[i].DigestKey != "" {
			shown[i].Keys = append(shown[i].Keys, string(items[i].DigestKey))
		}
	}
}

func setReady(jc *v1alpha1.JobCache, before *v1alpha1.JobCacheStatus, nodes inventory.Inventory) {
	bad := nodes.BadContent
	resolved := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionResolved)
	was := meta.FindStatusCondition(before.Conditions, v1alpha1.ConditionReady)
	switch {
	case resolved == nil:
	case resolved.Status != metav1.ConditionTrue:
		setCondition(jc, v1alpha1.ConditionReady, false, resolved.Reason, resolved.Message)
	case bad != nil:
		setCondition(jc, v1alpha1.ConditionReady, false, bad.Reason, fmt.Sprintf("item %q: %s", bad.Item, bad.Message))
	case was != nil && fault.Reason(was.Reason).Is(fault.BadContent) &&
		before.Revision == jc.Status.Revision && jc.Status.NodeCounts.Ready == 0:
		// The node that reported bad content is retrying, or has dropped the entry. The revision is the same, so its
		// content is still bad.
		setCondition(jc, v1alpha1.ConditionReady, false, was.Reason, was.Message)
	case nodes.Warning != "":
		setCondition(jc, v1alpha1.ConditionReady, true, v1alpha1.ReasonNoBytecode, "Pods can use it, but "+nodes.Warning)
	default:
		setCondition(jc, v1alpha1.ConditionReady, true, v1alpha1.ReasonResolved, "Pods can use it.")
	}
}

func setCondition(jc *v1alpha1.JobCache, kind string, isTrue bool, reason, message string) {
	condition := metav1.Condition{
		Type: kind, Status: metav1.ConditionFalse, ObservedGeneration: jc.Status.ObservedGeneration,
		Reason: reason, Message: text.Clip(message, maxMessage),
	}
	if isTrue {
		condition.Status = metav1.ConditionTrue
	}
	meta.SetStatusCondition(&jc.Status.Conditions, condition)
}

func (w *Writer) emitEvents(jc *v1alpha1.JobCache, before *v1alpha1.JobCacheStatus, record *revision.Record) {
	if record != nil && before.Revision != record.ID {
		w.event(jc, corev1.EventTypeNormal, v1alpha1.ReasonNewRevision, "New jobs get revision "+record.ID)
		if i := slices.IndexFunc(record.Items, func(item revision.Item) bool { return item.Unversioned() }); i >= 0 {
			w.event(jc, corev1.EventTypeWarning, v1alpha1.ReasonUnversioned, fmt.Sprintf(
				"item %q: the server sends neither ETag nor Last-Modified, or none that tells its files apart, "+
					"so each job fetches it again; set sha256 to share one copy",
				record.Items[i].Name))
		}
		for i, file := range jc.Spec.Files[:min(len(jc.Spec.Files), len(record.Items))] {
			if file.FetchPolicy == v1alpha1.Streaming && !record.Items[i].Streaming {
				w.event(jc, corev1.EventTypeWarning, v1alpha1.ReasonNotStreamed, fmt.Sprintf(
					"item %q acts as Eager, because it has packed layers, or a file with no size or no version",
					record.Items[i].Name))
			}
		}
	}
	ready := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionReady)
	was := meta.FindStatusCondition(before.Conditions, v1alpha1.ConditionReady)
	if ready == nil || ready.Reason == v1alpha1.ReasonResolved {
		return
	}
	if was == nil || was.Reason != ready.Reason || was.ObservedGeneration != ready.ObservedGeneration {
		w.event(jc, corev1.EventTypeWarning, ready.Reason, ready.Message)
	}
}

func (w *Writer) event(jc *v1alpha1.JobCache, kind, reason, note string) {
	w.Events.Eventf(jc, nil, kind, reason, "Check", "%s", text.Clip(note, text.MaxEventNote))
}
