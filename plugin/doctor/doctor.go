// Package doctor checks an installation, and says how to fix each problem that it finds.
package doctor

import (
	"context"
	"fmt"
	"io"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/jobcache/jobcache/plugin/agents"
	"github.com/jobcache/jobcache/plugin/session"
)

// Verdict is the result of a check.
type Verdict string

// The verdicts. Only Failed fails the command.
const (
	OK      Verdict = "OK"
	Warning Verdict = "Warning"
	Failed  Verdict = "Failed"
	Skipped Verdict = "Skipped"
)

// Report is what -o prints.
type Report struct {
	Findings []Finding `json:"findings"`
}

// Finding is one result of a check.
type Finding struct {
	Check   string  `json:"check"`
	Verdict Verdict `json:"verdict"`
	Detail  string  `json:"detail"`
	Fix     string  `json:"fix,omitempty"`
}

type doctor struct {
	*session.Session
	scrape agents.Scraper
	Report
	// check is the name of the check that is running.
	check string
}

func (d *doctor) note(verdict Verdict, detail, fix string) {
	d.Findings = append(d.Findings, Finding{Check: d.check, Verdict: verdict, Detail: detail, Fix: fix})
}

// noteAll adds one finding for all the named objects that have the same problem. It adds none if names is empty.
func (d *doctor) noteAll(verdict Verdict, problem string, names []string, fix string) {
	const shown = 5
	if len(names) > shown {
		names = append(names[:shown:shown], fmt.Sprintf("and %d more", len(names)-shown))
	}
	if len(names) > 0 {
		d.note(verdict, problem+": "+strings.Join(names, ", "), fix)
	}
}

// Run runs every check that the user has permission for. Only the live check changes anything in the cluster.
func Run(ctx context.Context, s *session.Session, scrape agents.Scraper, o Options) error {
	d := &doctor{Session: s, scrape: scrape}
	type check struct {
		name string
		// run adds a finding for each problem, and returns the text to show if it found none.
		run func(context.Context) (string, error)
	}
	checks := []check{
		{"Kubernetes", d.kubernetes},
		{"API", d.api},
		{"CSI driver", d.driver},
		{"Controller", d.controller},
		{"Webhook", d.webhook},
		{"Agents", d.agents},
		{"Hosts", d.hosts},
		{"Keepers", d.keepers},
		{"Disks", d.disks},
		{"JobCaches", d.jobCaches},
		{"Namespaces", d.namespaces},
		{"Reports", d.reports},
		{"Room", d.room},
		{"Quotas", d.quotas},
		{"Pods", d.pods},
	}
	if o.Live {
		checks = append(checks, check{liveCheck, func(ctx context.Context) (string, error) { return "", d.live(ctx, o) }})
	}
	for i, check := range checks {
		before := len(d.Findings)
		d.check = check.name
		switch okDetail, err := check.run(ctx); {
		case apierrors.IsForbidden(err) && check.name != liveCheck: // That one was asked for.
			d.note(Skipped, "it needs more rights", "")
		case err != nil && (i == 0 || ctx.Err() != nil):
			return err // The cluster cannot be reached, so every other check would fail too.
		case err != nil:
			d.note(Failed, session.Explain(err).Error(), "")
		case len(d.Findings) == before:
			d.note(OK, okDetail, "")
		}
	}
	if err := s.Print(d.Report, d.write); err != nil {
		return err
	}
	failed := 0
	for _, finding := range d.Findings {
		if finding.Verdict == Failed {
			failed++
		}
	}
	if failed > 0 {
		return fmt.Errorf("found %s", session.Count(failed, "fault", "faults"))
	}
	return nil
}

func (r Report) write(out io.Writer) {
	for _, finding := range r.Findings {
		session.Row(out, finding.Verdict, finding.Check, finding.Detail)
		if finding.Fix != "" {
			session.Row(out, "", "", "Fix: "+finding.Fix)
		}
	}
}
