// Package purge asks the agents to delete the entries that nothing uses.
package purge

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/plugin/session"
	"github.com/jobcache/jobcache/plugin/status"
)

const (
	writesAtOnce = 16
	pollInterval = 500 * time.Millisecond
)

// Options are the command's flags and arguments. If both Name and Node are empty, all entries are selected.
type Options struct {
	Name, Node string
	DryRun     bool
	// Timeout is how long to wait for the agents.
	Timeout time.Duration
}

// Outcome is what happened to an entry.
type Outcome string

// The outcomes.
const (
	Purged Outcome = "Purged"
	Spared Outcome = "Spared"
	// Marked entries will be deleted when their agent finds them unused.
	Marked Outcome = "Marked"
	// Unused entries are those that a dry run would have purged.
	Unused Outcome = "Unused"
)

// Report is what -o prints.
type Report struct {
	Entries []Entry `json:"entries"`
}

// Entry is one of the selected CacheEntries.
type Entry struct {
	Name    string  `json:"name"`
	Node    string  `json:"node"`
	URI     string  `json:"uri"`
	Bytes   int64   `json:"bytes"`
	Outcome Outcome `json:"outcome"`
	Why     string  `json:"why,omitempty"`

	uid types.UID
}

// Run purges the selected entries, and prints what happened to each.
func Run(ctx context.Context, s *session.Session, o Options) error {
	var onNode []client.ListOption
	if o.Node != "" {
		if err := s.Client.Get(ctx, client.ObjectKey{Name: o.Node}, &corev1.Node{}); err != nil {
			return session.NeedsClusterRights("purge", err)
		}
		onNode = append(onNode, client.MatchingFields{"spec.nodeName": o.Node})
	}
	var list v1alpha1.CacheEntryList
	if err := s.Client.List(ctx, &list, onNode...); err != nil {
		return session.NeedsClusterRights("purge", err)
	}
	if o.Name != "" {
		jc, err := s.JobCache(ctx, o.Name)
		if err != nil {
			return err
		}
		belongs := belongingTo(jc)
		list.Items = slices.DeleteFunc(list.Items, func(entry v1alpha1.CacheEntry) bool { return !belongs(&entry) })
	}
	report := Report{Entries: make([]Entry, len(list.Items))}
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(writesAtOnce)
	for i := range list.Items {
		group.Go(func() (err error) {
			report.Entries[i], err = mark(groupCtx, s.Client, &list.Items[i], o.DryRun)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return session.NeedsClusterRights("purge", err)
	}
	if err := report.await(ctx, s, o.Timeout, onNode); err != nil {
		return err
	}
	return s.Print(report, report.write)
}

// belongingTo returns a test for the entries of a JobCache. It matches the current revision's entries, and other
// versions of the same public files and archives, which it recognizes by their URI. Other entries cannot be recognized
// that way: the URI does not show a private entry's query or endpoint, nor which of a directory's files were included.
func belongingTo(jc *v1alpha1.JobCache) func(*v1alpha1.CacheEntry) bool {
	type origin struct {
		uri      string
		kind     content.Kind
		onDemand bool
	}
	origins := map[origin]bool{}
	add := func(item v1alpha1.Item, kind content.Kind, policy v1alpha1.FetchPolicy) {
		uri, _, err := source.ParseURI(item.URI, jc.Spec.BaseURI)
		if err == nil && item.SecretRef == nil && item.ServiceAccountName == "" && !source.MayHoldCredential(uri) && uri.Host != "" {
			origins[origin{source.Redact(uri), kind, policy == v1alpha1.OnDemand}] = true
		}
	}
	for _, file := range jc.Spec.Files {
		add(file.Item, content.File, file.FetchPolicy)
	}
	for _, archive := range jc.Spec.Archives {
		add(archive.Item, content.Archive, v1alpha1.Eager)
	}
	return func(entry *v1alpha1.CacheEntry) bool {
		if owner := entry.Spec.TenantNamespace; owner != "" && owner != jc.Namespace {
			return false
		}
		from := origin{entry.Spec.URI, content.Kind(entry.Spec.Type), entry.Spec.FetchPolicy == v1alpha1.OnDemand}
		if entry.Spec.Visibility == v1alpha1.Public && origins[from] {
			return true
		}
		return slices.ContainsFunc(jc.Status.Items, func(item v1alpha1.ItemStatus) bool {
			return status.Serves(entry, item)
		})
	}
}

// mark asks the agent to delete an entry once it is unused, which only the agent knows for sure. It does not delete the
// CacheEntry, because an agent that is down at that moment would create it again.
func mark(ctx context.Context, c client.Client, entry *v1alpha1.CacheEntry, dryRun bool) (result Entry, err error) {
	stale := false
	err = retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		if stale {
			newer := &v1alpha1.CacheEntry{}
			if err := c.Get(ctx, client.ObjectKeyFromObject(entry), newer); err != nil {
				return err
			}
			entry = newer
		}
		stale = true
		result = Entry{
			Name: entry.Name, Node: entry.Spec.NodeName, URI: entry.Spec.URI, uid: entry.UID,
			Bytes: entry.Status.DiskBytes + entry.Status.PackedBytes, Outcome: Marked, Why: whyInUse(entry),
		}
		switch {
		case result.Why != "":
			result.Outcome = Spared
			return nil
		case dryRun:
			result.Outcome = Unused
			return nil
		}
		marked := entry.DeepCopy()
		marked.Spec.EvictionPolicy = v1alpha1.WhenUnused
		return c.Patch(ctx, marked, client.MergeFromWithOptions(entry, client.MergeFromWithOptimisticLock{}))
	})
	return result, client.IgnoreNotFound(err)
}

// whyInUse says what still needs an entry. It returns "" if nothing does.
func whyInUse(entry *v1alpha1.CacheEntry) string {
	switch jobs, requesters := entry.Status.Jobs, entry.Spec.RequestedBy; {
	case entry.Status.RefCount > 0:
		var names []string
		for _, job := range jobs[:min(len(jobs), 3)] {
			names = append(names, fmt.Sprintf("%s %s/%s", job.Kind, job.Namespace, job.Name))
		}
		return fmt.Sprintf("in use by %s: %s",
			session.Count(int(entry.Status.RefCount), "job", "jobs"), strings.Join(names, ", "))
	case len(requesters) > 0:
		return fmt.Sprintf("prefetched; end that with `kubectl jobcache prefetch %s --stop -n %s`",
			requesters[0].Name, requesters[0].Namespace)
	}
	return ""
}

// await waits for the agents to delete the marked entries, and changes the outcome of each deleted one to Purged.
func (r Report) await(
	ctx context.Context, s *session.Session, timeout time.Duration, onNode []client.ListOption,
) error {
	began := s.Clock.Now()
	isMarked := func(e Entry) bool { return e.Outcome == Marked }
	for slices.ContainsFunc(r.Entries, isMarked) && s.Clock.Since(began) < timeout {
		if err := s.Pause(ctx, pollInterval); err != nil {
			return err
		}
		var list metav1.PartialObjectMetadataList
		list.SetGroupVersionKind(v1alpha1.GroupVersion.WithKind("CacheEntryList"))
		if err := s.Client.List(ctx, &list, onNode...); err != nil {
			return err
		}
		left := map[types.UID]bool{}
		for _, entry := range list.Items {
			left[entry.UID] = true
		}
		for i, entry := range r.Entries {
			if entry.Outcome == Marked && !left[entry.uid] {
				r.Entries[i].Outcome = Purged
			}
		}
	}
	return nil
}

func (r Report) write(out io.Writer) {
	if len(r.Entries) == 0 {
		fmt.Fprintln(out, "No matching entry is cached.")
		return
	}
	counts, bytes := map[Outcome]int{}, map[Outcome]int64{}
	session.Row(out, "NODE", "URI", "SIZE", "OUTCOME", "WHY")
	for _, entry := range r.Entries {
		counts[entry.Outcome]++
		bytes[entry.Outcome] += entry.Bytes
		session.Row(out, entry.Node, entry.URI, session.Bytes(entry.Bytes), entry.Outcome, entry.Why)
	}
	for _, line := range []struct {
		outcome Outcome
		format  string
	}{
		{Purged, "Purged %s (%s)."}, {Unused, "Would purge %s (%s)."}, {Spared, "Spared %s (%s) in use."},
		{Marked, "Marked %s (%s) for deletion once the agent is up and no job uses it."},
	} {
		if count := counts[line.outcome]; count > 0 {
			fmt.Fprintf(out, line.format+"\n", session.Count(count, "entry", "entries"), session.Bytes(bytes[line.outcome]))
		}
	}
}
