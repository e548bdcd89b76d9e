// Package status shows a JobCache: its items and jobs, each node's progress, and why its pods are waiting.
package status

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/plugin/session"
)

// interval is how often Watch refreshes. It is half the interval at which agents report.
const interval = time.Second

// Report is what -o prints.
type Report struct {
	Namespace  string `json:"namespace"`
	Name       string `json:"name"`
	Generation int64  `json:"generation"`
	v1alpha1.JobCacheStatus
	// Revisions replaces the status's field of the same name, and adds the pods.
	Revisions []Revision `json:"revisions,omitempty"`
	Nodes     []Node     `json:"nodes,omitempty"`
	// NodesHidden is set if the user may not read CacheEntries.
	NodesHidden bool      `json:"nodesHidden,omitempty"`
	Waiting     []Waiting `json:"waiting,omitempty"`
}

// Condition returns the condition of a type, or nil if there is none for the JobCache's current generation.
func (r *Report) Condition(kind string) *metav1.Condition {
	for i, condition := range r.Conditions {
		if condition.Type == kind && condition.ObservedGeneration == r.Generation {
			return &r.Conditions[i]
		}
	}
	return nil
}

// observer builds reports, and remembers enough between them to measure rates.
type observer struct {
	*session.Session
	name string
	// entries is nil if the user may not read them.
	entries   client.Reader
	rateMeter rateMeter
}

func newObserver(ctx context.Context, s *session.Session, name string) (*observer, error) {
	o := &observer{Session: s, name: job.Normalize(s.Namespace, name), entries: s.Client, rateMeter: rateMeter{}}
	err := s.Client.List(ctx, &v1alpha1.CacheEntryList{}, client.Limit(1))
	if apierrors.IsForbidden(err) {
		o.entries, err = nil, nil
	}
	return o, err
}

func (o *observer) observe(ctx context.Context) (*Report, error) {
	jc, err := o.jobCache(ctx)
	if err != nil {
		return nil, err
	}
	r := &Report{
		Namespace: jc.Namespace, Name: jc.Name, Generation: jc.Generation,
		JobCacheStatus: jc.Status, NodesHidden: o.entries == nil,
	}
	if o.entries != nil {
		var list v1alpha1.CacheEntryList
		if err := o.entries.List(ctx, &list, client.UnsafeDisableDeepCopy); err != nil {
			return nil, err
		}
		r.Nodes = nodesOf(jc, list.Items)
		o.rateMeter.measure(r.Nodes, o.Clock.Now())
	}
	if r.Revisions, err = o.revisions(ctx, jc); err != nil {
		return nil, err
	}
	r.Waiting, err = o.waiting(ctx, r)
	return r, err
}

// Run prints one report.
func Run(ctx context.Context, s *session.Session, name string) error {
	o, err := newObserver(ctx, s, name)
	if err != nil {
		return err
	}
	r, err := o.observe(ctx)
	if err != nil {
		return err
	}
	return s.Print(r, r.write)
}

// Watch shows a report after each change, until done says so or ctx ends.
func Watch(ctx context.Context, s *session.Session, name string, done func(*Report) (bool, error)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	o, err := newObserver(ctx, s, name)
	if err != nil {
		return err
	}
	if o.entries != nil {
		// Watch the CacheEntries, because a large cluster has too many to list every second.
		if o.entries, err = watchEntries(ctx, s); err != nil {
			return err
		}
	}
	shown := screen{Session: s}
	for {
		r, err := o.observe(ctx)
		if err == nil {
			err = shown.show(r)
		}
		if err != nil {
			return err
		}
		if finished, err := done(r); finished || err != nil {
			return err
		}
		if err := s.Pause(ctx, interval); err != nil {
			return err
		}
	}
}

func watchEntries(ctx context.Context, s *session.Session) (client.Reader, error) {
	watched, err := cache.New(s.Config, cache.Options{
		Scheme: s.Client.Scheme(), Mapper: s.Client.RESTMapper(), DefaultTransform: cache.TransformStripManagedFields(),
	})
	if err != nil {
		return nil, err
	}
	go watched.Start(ctx) //nolint:errcheck // it fails only if started twice
	watched.WaitForCacheSync(ctx)
	return watched, ctx.Err()
}
