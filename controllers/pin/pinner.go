package pin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/singleflight"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/events"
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
	Launchers job.Launchers
	Events    events.EventRecorder
	// PeerHas reports whether some node can give an entry to others.
	PeerHas func(context.Context, content.Key) bool

	flights singleflight.Group
}

// Use is one pod's use of one JobCache.
type Use struct {
	Pod      *corev1.Pod
	Job      content.Job
	JobCache string
	// Waited is how long the pod's node has been asking for the volume.
	Waited time.Duration
}

func (u Use) owner() client.ObjectKey {
	return client.ObjectKey{Namespace: u.Job.Namespace, Name: u.JobCache}
}

// Pinned is a pin with its record. Callers may share it, so none changes it.
type Pinned struct {
	*Pin
	Record *revision.Record
}

var (
	errSuperseded = fault.New(brokerapi.Superseded, "the job has moved to another revision")
	// errRecordLost is not a NotFound of the API's: to take it for a missing pin would give the job other bytes.
	errRecordLost = fault.New(fault.SourceChanged, "the record of the revision that this job is pinned to was deleted")
)

// Cached returns a job's pin as the cache last saw it. The error of a missing one is apierrors.IsNotFound.
func (p *Pinner) Cached(ctx context.Context, j content.Job, jobCache string) (Pinned, error) {
	return p.read(ctx, p.Client, j, jobCache)
}

// Live is Cached, from the API server.
func (p *Pinner) Live(ctx context.Context, j content.Job, jobCache string) (Pinned, error) {
	return p.read(ctx, p.Client.Live, j, jobCache)
}

func (p *Pinner) read(ctx context.Context, from client.Reader, j content.Job, jobCache string) (Pinned, error) {
	pin, err := p.readPin(ctx, from, j, jobCache)
	if err != nil {
		return Pinned{}, err
	}
	return p.withRecord(ctx, pin)
}

func (p *Pinner) readPin(ctx context.Context, from client.Reader, j content.Job, jobCache string) (*Pin, error) {
	object := &corev1.ConfigMap{}
	if err := from.Get(ctx, p.Client.Own(objectName(j, jobCache)), object); err != nil {
		return nil, err
	}
	return Decode(object)
}

func (p *Pinner) withRecord(ctx context.Context, pin *Pin) (Pinned, error) {
	record, err := p.Revisions.Load(ctx, pin.Owner(), pin.Revision)
	if apierrors.IsNotFound(err) {
		err = errRecordLost
	}
	return Pinned{pin, record}, err
}

// Pin returns a job's pin. A lost one is recovered, and a new job is pinned to the current revision.
func (p *Pinner) Pin(ctx context.Context, u Use) (Pinned, error) {
	owner, err := p.Launchers.OwnerOf(ctx, p.Client.Live, u.Pod, u.Job)
	if err != nil {
		return Pinned{}, err
	}
	flight := fmt.Sprintf("%s %v", objectName(u.Job, u.JobCache), owner)
	pinned, err := kube.Await(ctx, &p.flights, flight, func(ctx context.Context) (Pinned, error) {
		return untilUnraced(func() (Pinned, error) { return p.pin(ctx, u, owner) })
	})
	if errors.Is(err, errRecordLost) {
		return p.withoutRecord(ctx, u, pinned.Pin)
	}
	return pinned, err
}

func (p *Pinner) pin(ctx context.Context, u Use, owner *job.Owner) (Pinned, error) {
	pin, err := p.readPin(ctx, p.Client.Live, u.Job, u.JobCache)
	if apierrors.IsNotFound(err) {
		return p.create(ctx, u, owner)
	} else if err != nil {
		return Pinned{}, err
	}
	if again, err := p.createdAgain(ctx, u, pin, owner); err != nil {
		return Pinned{}, err
	} else if again {
		pin.Owners = []job.Owner{*owner}
		return p.point(ctx, pin, p.Checker.Current(ctx, u.owner(), u.Waited))
	}
	if pin.addOwner(owner) {
		err = pin.write(ctx, p.Client)
	}
	if err == nil {
		err = p.Client.Keep(ctx, pin.object)
	}
	if err != nil {
		return Pinned{}, err
	}
	return p.withRecord(ctx, pin)
}

func (p *Pinner) create(ctx context.Context, u Use, owner *job.Owner) (Pinned, error) {
	pin := &Pin{Format: format, Job: u.Job, JobCache: u.JobCache}
	pin.addOwner(owner)
	found, err := p.recoverFrom(ctx, u)
	if err != nil {
		return Pinned{}, err
	}
	if found == nil {
		pinned, err := p.point(ctx, pin, p.Checker.Current(ctx, u.owner(), u.Waited))
		if err == nil && owner != nil {
			p.warnOfRollback(ctx, u, *owner, pinned.Revision)
		}
		return pinned, err
	}
	pin.Revision, pin.Serial, pin.Digests, pin.Settled = found.Revision, found.Serial, found.Digests, true
	if err := pin.write(ctx, p.Client); err != nil {
		return Pinned{}, err
	}
	return p.withRecord(ctx, pin)
}

// warnOfRollback tells a rolled-back service that has no pin of its bytes. It does not wait, as it may never have had one.
func (p *Pinner) warnOfRollback(ctx context.Context, u Use, owner job.Owner, revision string) {
	if rollback, _ := owner.IsRollback(ctx, p.Client.Live, u.Job.Namespace); rollback {
		p.Events.Eventf(u.Pod, nil, corev1.EventTypeWarning, string(fault.SourceChanged), "Pin",
			"SourceChanged: %s %s has an earlier template, but no pin says which revision of JobCache %q it had, so it gets the current one, %s",
			u.Job.Kind, u.Job.Name, u.JobCache, revision)
	}
}

// createdAgain reports whether a launcher's workload was deleted and created again with the same labels, which is a new run.
func (p *Pinner) createdAgain(ctx context.Context, u Use, pin *Pin, owner *job.Owner) (bool, error) {
	if owner == nil || pin.Ownerless || owner.Kind != p.Launchers.Of(u.Job).OwnerKind || !slices.ContainsFunc(pin.Owners,
		func(old job.Owner) bool {
			return old.Kind == owner.Kind && old.Name == owner.Name && old.UID != owner.UID
		}) {
		return false, nil
	}
	if state, err := job.StateOf(ctx, p.Client.Live, u.Job.Namespace, pin.Owners...); state != job.Ended || err != nil {
		return false, err
	}
	// It is the same run if the new owner has adopted pods that have the old bytes.
	relatives, err := p.relatives(ctx, u)
	return err == nil && !slices.ContainsFunc(relatives, func(pod corev1.Pod) bool {
		controller := metav1.GetControllerOfNoCopy(&pod)
		return controller != nil && controller.UID == owner.UID && hasVolume(&pod, u.JobCache)
	}), err
}

// withoutRecord is Pin for a job whose revision was deleted.
func (p *Pinner) withoutRecord(ctx context.Context, u Use, pin *Pin) (Pinned, error) {
	record, err := p.record(ctx, u, pin.Revision)
	if !apierrors.IsNotFound(err) {
		return Pinned{pin, record}, err
	}
	pinned, err := p.Reconsider(ctx, u, Pinned{Pin: pin}, brokerapi.Failure{Serial: pin.Serial, Reason: fault.SourceChanged})
	if errors.Is(err, errRecordLost) || err == nil && pinned.Record == nil {
		err = p.lost(u, "the record of revision %s, which this job is pinned to, was deleted", pin.Revision)
	}
	return pinned, err
}

// point writes the pin with the revision that a check found. No pod has seen that yet.
func (p *Pinner) point(ctx context.Context, pin *Pin, current revision.Outcome) (Pinned, error) {
	if current.Err != nil {
		return Pinned{}, current.Err
	}
	record := current.Record
	pin.Revision, pin.Serial, pin.Settled, pin.Digests = record.ID, rand.Text(), false, map[content.Key]string{}
	pin.Stale, pin.Unreadable, pin.Former = "", "", nil
	if current.Stale != nil {
		pin.Stale = text.Clip(current.Stale.Error(), maxStale)
	}
	for i, item := range record.Revision(pin.Serial).Items {
		if record.Items[i].Unversioned() {
			pin.Digests[item.Key] = ""
		}
	}
	return Pinned{pin, record}, pin.write(ctx, p.Client)
}

// Settle fixes the pin for good, provided that it is still the one with this serial,
// and that the caller's copies of unversioned items are the same as other nodes'.
func (p *Pinner) Settle(ctx context.Context, j content.Job, jobCache, serial string, digests map[content.Key]string) (Pinned, error) {
	// A job's nodes often say the same at once, and all writes but one would be refused.
	return kube.Await(ctx, &p.flights, fmt.Sprintf("%s %q %q", objectName(j, jobCache), serial, digests), func(ctx context.Context) (Pinned, error) {
		return p.settle(ctx, j, jobCache, serial, digests)
	})
}

func (p *Pinner) settle(ctx context.Context, j content.Job, jobCache, serial string, digests map[content.Key]string) (Pinned, error) {
	return untilUnraced(func() (Pinned, error) {
		pinned, err := p.Live(ctx, j, jobCache)
		if apierrors.IsNotFound(err) || err == nil && pinned.Serial != serial {
			return pinned, errSuperseded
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

// maxStale leaves an event within what the API server takes.
const maxDigest, maxStale = 128, 700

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
