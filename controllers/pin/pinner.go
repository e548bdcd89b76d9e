package pin

import (
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"golang.org/x/sync/singleflight"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/controllers/job"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/text"
)

// Pinner makes, moves and settles pins. Replicas need no lock: each write is conditional on what was read.
type Pinner struct {
	Client    kube.Client
	Checker   *revision.Checker
	Revisions *revision.Store

	flights singleflight.Group
}

// Pinned is a pin with its record. Callers may share it, so none changes it.
type Pinned struct {
	*Pin
	Record *revision.Record
}

// Cached returns a job's pin as the cache last saw it. The error of a missing one is apierrors.IsNotFound.
func (p *Pinner) Cached(ctx context.Context, j content.Job, jobCache string) (Pinned, error) {
	return p.read(ctx, p.Client, j, jobCache)
}

// Live is Cached, from the API server.
func (p *Pinner) Live(ctx context.Context, j content.Job, jobCache string) (Pinned, error) {
	return p.read(ctx, p.Client.Live, j, jobCache)
}

func (p *Pinner) read(ctx context.Context, from client.Reader, j content.Job, jobCache string) (Pinned, error) {
	object := &corev1.ConfigMap{}
	if err := from.Get(ctx, p.Client.Own(objectName(j, jobCache)), object); err != nil {
		return Pinned{}, err
	}
	pin, err := Decode(object)
	if err != nil {
		return Pinned{}, err
	}
	record, err := p.Revisions.Load(ctx, pin.Owner(), pin.Revision)
	if apierrors.IsNotFound(err) {
		// Not wrapped: to take this for a missing pin would give the job other bytes.
		err = fault.New(fault.SourceChanged, "the record of revision %s, which this job is pinned to, was deleted; start a new job", pin.Revision)
	}
	return Pinned{pin, record}, err
}

// Pin returns a job's pin. A new job is pinned to the current revision.
func (p *Pinner) Pin(ctx context.Context, j content.Job, jobCache string) (Pinned, error) {
	return kube.Await(ctx, &p.flights, objectName(j, jobCache), func(ctx context.Context) (Pinned, error) {
		return untilUnraced(func() (Pinned, error) {
			pinned, err := p.Live(ctx, j, jobCache)
			if err == nil {
				return pinned, p.Client.Keep(ctx, pinned.object)
			} else if !apierrors.IsNotFound(err) {
				return Pinned{}, err
			}
			pin := &Pin{Format: format, Job: j, JobCache: jobCache}
			outcome := p.Checker.Current(ctx, pin.Owner())
			record, err := outcome.Record, outcome.Err
			if err != nil {
				return Pinned{}, err
			}
			return p.point(ctx, pin, record)
		})
	})
}

// Reconsider is Pin for a job whose node has failed to get its items. The job moves to
// the current revision if no pod of it has seen any bytes yet, or if it is a service and its bytes are gone.
func (p *Pinner) Reconsider(ctx context.Context, j content.Job, jobCache string, failure brokerapi.Failure) (Pinned, error) {
	pinned, err := p.Pin(ctx, j, jobCache)
	if err != nil || !pinned.mayMove(failure) {
		return pinned, err
	}
	return kube.Await(ctx, &p.flights, pinned.Serial, func(ctx context.Context) (Pinned, error) {
		outcome := p.Checker.Check(ctx, pinned.Owner())
		record, err := outcome.Record, outcome.Err
		if err != nil && (pinned.Settled || passes(failure)) {
			return pinned, nil // there is nowhere to move to, and the pinned bytes may yet be had
		} else if err != nil {
			return Pinned{}, err
		}
		return untilUnraced(func() (Pinned, error) {
			pinned, err := p.Live(ctx, j, jobCache)
			if err != nil || !pinned.mayMove(failure) {
				return pinned, err
			}
			// An unversioned source changes without giving a new revision.
			if record.ID == pinned.Revision && (len(pinned.Digests) == 0 || failure.Reason != fault.SourceChanged) {
				return pinned, nil
			}
			pinned.Former = pinned.leftBehind()
			return p.point(ctx, pinned.Pin, record)
		})
	})
}

func (p *Pin) mayMove(failure brokerapi.Failure) bool {
	return p.Serial == failure.Serial && (!p.Settled || job.Rolls(p.Job) && !passes(failure))
}

// passes reports whether a failure says nothing against the pinned revision.
func passes(failure brokerapi.Failure) bool {
	return failure.Reason == fault.SourceUnavailable || failure.Reason == fault.NoSpace || failure.Reason == fault.Internal
}

func (p *Pinner) point(ctx context.Context, pin *Pin, record *revision.Record) (Pinned, error) {
	pin.Revision, pin.Serial, pin.Settled, pin.Digests = record.ID, rand.Text(), false, map[content.Key]string{}
	for i, item := range record.Revision(pin.Serial).Items {
		if record.Items[i].Unversioned() {
			pin.Digests[item.Key] = ""
		}
	}
	return Pinned{pin, record}, pin.write(ctx, p.Client)
}

// Settle fixes the pin for good, provided that it is still the one with this serial,
// and that the caller's copies of unversioned items are the same as other nodes'.
func (p *Pinner) Settle(ctx context.Context, j content.Job, jobCache, serial string, digests map[content.Key]string) error {
	// A job's nodes often say the same at once, and all writes but one would be refused.
	_, err := kube.Await(ctx, &p.flights, fmt.Sprintf("%s %q %q", objectName(j, jobCache), serial, digests), func(ctx context.Context) (Pinned, error) {
		return p.settle(ctx, j, jobCache, serial, digests)
	})
	return err
}

func (p *Pinner) settle(ctx context.Context, j content.Job, jobCache, serial string, digests map[content.Key]string) (Pinned, error) {
	return untilUnraced(func() (Pinned, error) {
		pinned, err := p.Live(ctx, j, jobCache)
		if apierrors.IsNotFound(err) || err == nil && pinned.Serial != serial {
			return pinned, fault.New(brokerapi.Superseded, "the job has moved to another revision")
		} else if err != nil {
			return pinned, err
		}
		if pinned.Settled {
			return pinned, pinned.agrees(digests)
		}
		pinned.Settled = true
		for key := range pinned.Digests {
			pinned.Digests[key] = text.Clip(digests[key], maxDigest)
		}
		return pinned, pinned.write(ctx, p.Client)
	})
}

const maxDigest = 128

func (p Pinned) agrees(digests map[content.Key]string) error {
	for _, item := range p.Record.Revision(p.Serial).Items {
		if want, own := p.Digests[item.Key]; own && digests[item.Key] != want {
			return fmt.Errorf("item %q: %w", item.Name, fault.New(fault.SourceChanged,
				"the source now gives other bytes than this job's earlier pods got; start a new job, and set sha256 to share one copy"))
		}
	}
	return nil
}

// untilUnraced repeats a read and a conditional write while another writer comes between them.
func untilUnraced(try func() (Pinned, error)) (pinned Pinned, err error) {
	backoff := wait.Backoff{Steps: 8, Duration: 2 * time.Millisecond, Factor: 2, Jitter: 1}
	raced := func(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }
	err = retry.OnError(backoff, raced, func() error {
		pinned, err = try()
		return err
	})
	return pinned, err
}
