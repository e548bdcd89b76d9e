package status

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"
	"time"

	"golang.org/x/term"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/internal/text"
	"github.com/jobcache/jobcache/plugin/session"
)

const (
	barWidth = 20
	// maxRows keeps a large job's report to a screen or two. With -o, every row is printed.
	maxRows = 20
	// askOwner stands for the message of a shared JobCache, which its users are not shown.
	askOwner = "its owner can see why"
)

func (r *Report) write(out io.Writer) {
	r.writeHeading(out)
	table(out, r.Items, []any{"ITEM", "SIZE", "VISIBILITY", "VERSION"}, func(item v1alpha1.ItemStatus) []any {
		size := "unknown"
		if item.SizeBytes != nil {
			size = session.Bytes(*item.SizeBytes)
		}
		return []any{item.Name, size, item.Visibility, shortVersion(item.Version)}
	})
	r.writeRevisions(out)
	table(out, r.Jobs, []any{"JOB", "REVISION"}, func(job v1alpha1.JobStatus) []any {
		if r.Revision != "" && job.Revision != r.Revision {
			job.Revision += " (an earlier one)"
		}
		if job.Namespace != "" {
			job.Name += " in " + job.Namespace
		}
		return []any{job.Kind + "/" + job.Name, job.Revision}
	})
	// Sorting by the state's name puts Failed and Fetching nodes first.
	nodes := slices.SortedStableFunc(slices.Values(r.Nodes), func(a, b Node) int {
		return cmp.Compare(a.State, b.State)
	})
	table(out, nodes, []any{"NODE", "STATE", "PROGRESS", "DETAIL"}, func(n Node) []any {
		return []any{n.Name, n.State, n.progress(), n.detail()}
	})
	if r.NodesHidden && !job.IsShared(r.Name) {
		fmt.Fprint(out, "\nEach node's progress is shown to those who may list CacheEntries.\n")
	}
	table(out, r.Waiting, []any{"WAITING", "NODE", "WHY"}, func(w Waiting) []any {
		return []any{w.Kind + "/" + w.Name, cmp.Or(w.Node, "none"), w.Why}
	})
}

func (r *Report) writeHeading(out io.Writer) {
	switch ready := r.Condition(v1alpha1.ConditionReady); {
	case ready == nil:
		session.Row(out, fmt.Sprintf("JobCache %s has not been checked yet. "+
			"If that lasts, run `kubectl jobcache doctor`.", r.Name))
	case ready.Status == metav1.ConditionTrue:
		session.Row(out, fmt.Sprintf("JobCache %s is ready, at revision %s.", r.Name, r.Revision))
	default:
		session.Row(out, fmt.Sprintf("JobCache %s is not ready. %s: %s", r.Name, ready.Reason, cmp.Or(ready.Message, askOwner)))
	}
	if job.IsShared(r.Name) {
		return
	}
	session.Row(out, fmt.Sprintf("Jobs: %d. Nodes: %d ready, %d fetching, %d failed.",
		r.JobCount, r.NodeCounts.Ready, r.NodeCounts.Fetching, r.NodeCounts.Failed))
	if len(r.UsedBy) > 0 {
		session.Row(out, "Jobs of other namespaces: "+userList(r.UsedBy))
	}
	if prefetched := r.Condition(v1alpha1.ConditionPrefetched); prefetched != nil {
		session.Row(out, fmt.Sprintf("Prefetch: %s. %s", prefetched.Reason, prefetched.Message))
	}
}

func table[T any](out io.Writer, rows []T, heading []any, cells func(T) []any) {
	if len(rows) == 0 {
		return
	}
	fmt.Fprintln(out)
	session.Row(out, heading...)
	for _, row := range rows[:min(len(rows), maxRows)] {
		session.Row(out, cells(row)...)
	}
	writeRest(out, len(rows))
}

func writeRest(out io.Writer, rows int) {
	if rows > maxRows {
		fmt.Fprintf(out, "and %d more, which -o yaml lists\n", rows-maxRows)
	}
}

func shortVersion(version string) string { return cmp.Or(text.Clip(version, 48), "none") }

func (n Node) progress() string {
	if n.sizeUnknown {
		return session.Bytes(n.DoneBytes) + " of an unknown size"
	}
	share := 1.0
	if n.TotalBytes > 0 {
		share = float64(n.DoneBytes) / float64(n.TotalBytes)
	}
	full := min(max(int(share*barWidth), 0), barWidth)
	bar := strings.Repeat("#", full) + strings.Repeat("-", barWidth-full)
	return fmt.Sprintf("[%s] %3d%% of %s", bar, int(share*100), session.Bytes(n.TotalBytes))
}

func (n Node) detail() string {
	var parts []string
	add := func(applies bool, part string) {
		if applies {
			parts = append(parts, part)
		}
	}
	fetching := !n.began.IsZero()
	unpacking := fetching && !n.sizeUnknown && n.DoneBytes == n.TotalBytes
	add(unpacking, "unpacking and flushing")
	add(fetching && !unpacking, session.Bytes(n.BytesPerSecond)+"/s")
	add(n.SecondsLeft > 0, (time.Duration(n.SecondsLeft)*time.Second).String()+" left")
	add(n.PeerBytes > 0, session.Bytes(n.PeerBytes)+" from peers")
	add(n.OnDemandBytes > 0, session.Bytes(n.OnDemandBytes)+" of on-demand pages")
	add(n.Message != "", n.Message)
	return strings.Join(parts, ", ")
}

// screen shows a series of reports. On a terminal each replaces the last, and otherwise each is printed below it.
type screen struct {
	*session.Session
	last *Report
	// rows is how many terminal rows the last report takes.
	rows int
}

func (s *screen) show(r *Report) error {
	last := s.last
	s.last = r
	if reflect.DeepEqual(r, last) {
		return nil
	}
	if file, ok := s.Out.(*os.File); ok && s.Format == "" {
		if width, height, err := term.GetSize(int(file.Fd())); err == nil && width > 0 {
			return s.redraw(session.Render(r.write), width, height)
		}
	}
	if last != nil {
		fmt.Fprint(s.Out, map[session.Format]string{"": "\n", session.YAML: "---\n"}[s.Format])
	}
	return s.Print(r, r.write)
}

func (s *screen) redraw(frame string, width, height int) error {
	var erase string
	if s.rows > 0 {
		erase = fmt.Sprintf("\x1b[%dA\x1b[J", s.rows)
	}
	// The cursor cannot go back above the top of the window, so a frame is cut to fit.
	var kept strings.Builder
	s.rows = 0
	for line := range strings.Lines(frame) {
		rows := max(1, (len([]rune(line))-1+width-1)/width)
		if s.rows+rows >= height {
			break
		}
		s.rows += rows
		kept.WriteString(line)
	}
	_, err := io.WriteString(s.Out, erase+kept.String())
	return err
}
