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

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/controllers/share"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/internal/text"
)

// Pinner creates, moves and commits pins. Replicas need no lock, because each write fails if the pin has changed since
// it was read.
type Pinner struct {
	Client    kube.Client
	Checker   *revision.Checker
	Revisions *revision.Store
	Launchers job.Launchers
	Events    events.EventRecorder
	// PeerHas reports whether some node can serve an entry to other nodes.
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
	return job.Resolve(u.Job.Namespace, u.JobCache)
}

// Pinned is a pin together with its revision's record. It may be shared between callers, so it must not be changed.
type Pinned struct {
	*Pin
	Record *revision.Record
}

var (
	errSuperseded = fault.New(brokerapi.Superseded, "the job has moved to another revision")
	// errRecordLost must not satisfy apierrors.IsNotFound. A caller would take that for a missing pin, and would pin
	// the job again to different bytes.
	errRecordLost = fault.New(fault.SourceChanged, "the record of the revision that this job is pinned to was deleted")
)

// Cached returns a job's pin from the informer cache. If there is none, the error satisfies apierrors.IsNotFound.
func (p *Pinner) Cached(ctx context.Context, j content.Job, jobCache string) (Pinned, error) {
	return p.read(ctx, p.Client, j, jobCache)
}

// Live is like Cached, but reads from the API server.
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

// Pin returns a job's pin. It recovers a pin that was deleted, and pins a new job to the current revision.
func (p *Pinner) Pin(ctx context.Context, u Use) (Pinned, error) {
	owner, err := p.Launchers.OwnerOf(ctx, p.Client.Live, u.Pod, u.Job)
	if err != nil {
		return Pinned{}, err
	}
	flight := fmt.Sprintf("%s %v", objectName(u.Job, u.JobCache), owner)
	pinned, err := kube.SingleFlight(ctx, &p.flights, flight, func(ctx context.Context) (Pinned, error) {
		return retryOnWriteRace(func() (Pinned, error) { return p.pin(ctx, u, owner) })
	})
	if errors.Is(err, errRecordLost) {
		return p.pinWithDeletedRecord(ctx, u, pinned.Pin)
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
	recreated, err := p.ownerWasRecreated(ctx, u, pin, owner)
	if err != nil {
		return Pinned{}, err
	}
	if recreated {
		pin.Owners = []job.Owner{*owner}
		return p.setRevision(ctx, pin, p.Checker.Current(ctx, u.owner(), u.Waited))
	}
	if pin.addOwner(owner) {
		err = pin.write(ctx, p.Client)
	}
	if err == nil {
		err = p.Client.MarkUsed(ctx, pin.object)
	}
	if err != nil {
		return Pinned{}, err
	}
	return p.withRecord(ctx, pin)
}

func (p *Pinner) create(ctx context.Context, u Use, owner *job.Owner) (Pinned, error) {
	// A pin gives its job's nodes the owner's credentials, and any pod can name any JobCache in a volume.
	if err := share.Check(ctx, p.Client.Live, u.Job.Namespace, u.JobCache); err != nil {
		return Pinned{}, err
	}
	pin := &Pin{Format: format, Job: u.Job, JobCache: u.JobCache}
	pin.addOwner(owner)
	found, err := p.recoverPin(ctx, u)
	if err != nil {
		return Pinned{}, err
	}
	if found == nil {
		pinned, err := p.setRevision(ctx, pin, p.Checker.Current(ctx, u.owner(), u.Waited))
		if err == nil && owner != nil {
			p.warnIfRollback(ctx, u, *owner, pinned.Revision)
		}
		return pinned, err
	}
	pin.Revision = found.Revision
	pin.Serial = found.Serial
	pin.Digests = found.Digests
	pin.Committed = true
	if err := pin.write(ctx, p.Client); err != nil {
		return Pinned{}, err
	}
	return p.withRecord(ctx, pin)
}

// warnIfRollback warns that a rolled-back service gets the current revision, because its earlier pin is gone. The pod
// is not held back, since the earlier template may never have had a pin.
func (p *Pinner) warnIfRollback(ctx context.Context, u Use, owner job.Owner, revision string) {
	if rollback, _ := owner.IsRollback(ctx, p.Client.Live, u.Job.Namespace); rollback {
		p.Events.Eventf(u.Pod, nil, corev1.EventTypeWarning, string(fault.SourceChanged), "Pin",
			"SourceChanged: %s %s was rolled back, but no pin records which revision of JobCache %q it had, "+
				"so it gets the current one, %s",
			u.Job.Kind, u.Job.Name, u.JobCache, revision)
	}
}

// ownerWasRecreated reports whether a launcher's workload, such as a LeaderWorkerSet, was deleted and created again
// with the same labels. That is a new run, which gets the current revision.
func (p *Pinner) ownerWasRecreated(ctx context.Context, u Use, pin *Pin, owner *job.Owner) (bool, error) {
	if owner == nil || pin.Ownerless || owner.Kind != p.Launchers.Of(u.Job).OwnerKind {
		return false, nil
	}
	replaced := func(old job.Owner) bool {
		return old.Kind == owner.Kind && old.Name == owner.Name && old.UID != owner.UID
	}
	if !slices.ContainsFunc(pin.Owners, replaced) {
		return false, nil
	}
	if state, err := job.StateOf(ctx, p.Client.Live, u.Job.Namespace, pin.Owners...); state != job.Ended || err != nil {
		return false, err
	}
	// It is the same run if the new owner has adopted pods that have the old bytes.
	relatedPods, err := p.relatedPods(ctx, u)
	return err == nil && !slices.ContainsFunc(relatedPods, func(pod corev1.Pod) bool {
		controller := metav1.GetControllerOfNoCopy(&pod)
		return controller != nil && controller.UID == owner.UID && hasVolume(&pod, u.JobCache)
	}), err
}

// pinWithDeletedRecord finishes Pin for a job whose revision's record was deleted.
func (p *Pinner) pinWithDeletedRecord(ctx context.Context, u Use, pin *Pin) (Pinned, error) {
	record, err := p.record(ctx, u, pin.Revision)
	if !apierrors.IsNotFound(err) {
		return Pinned{pin, record}, err
	}
	failure := brokerapi.Failure{Serial: pin.Serial, Reason: fault.SourceChanged}
	pinned, err := p.MoveAfterFailure(ctx, u, Pinned{Pin: pin}, failure)
	if errors.Is(err, errRecordLost) || err == nil && pinned.Record == nil {
		err = p.unrecoverable(u, "the record of revision %s, which this job is pinned to, was deleted", pin.Revision)
	}
	return pinned, err
}

// setRevision writes the pin, uncommitted, with the revision that a check found.
func (p *Pinner) setRevision(ctx context.Context, pin *Pin, current revision.Outcome) (Pinned, error) {
	if current.Err != nil {
		return Pinned{}, current.Err
	}
	record := current.Record
	pin.Revision = record.ID
	pin.Serial = rand.Text()
	pin.Committed = false
	pin.Digests = map[content.Key]string{}
	pin.Stale = ""
	pin.Unreadable = ""
	pin.Former = nil
	if current.Stale != nil {
		pin.Stale = text.Clip(current.Stale.Error(), maxStaleLength)
	}
	for i, item := range record.Revision(pin.Serial).Items {
		if record.Items[i].Unversioned() {
			pin.Digests[item.Key] = ""
		}
	}
	return Pinned{pin, record}, pin.write(ctx, p.Client)
}

// Commit marks the pin as seen by a pod, so that it can no longer move freely. It fails if the pin no longer has this
// serial, or if the digests of the caller's unversioned items differ from those of the first node to commit.
func (p *Pinner) Commit(
	ctx context.Context, j content.Job, jobCache, serial string, digests map[content.Key]string,
) (Pinned, error) {
	// A job's nodes often commit at the same moment. They share one write, since all but one would conflict.
	flight := fmt.Sprintf("%s %q %q", objectName(j, jobCache), serial, digests)
	return kube.SingleFlight(ctx, &p.flights, flight, func(ctx context.Context) (Pinned, error) {
		return p.commit(ctx, j, jobCache, serial, digests)
	})
}

func (p *Pinner) commit(
	ctx context.Context, j content.Job, jobCache, serial string, digests map[content.Key]string,
) (Pinned, error) {
	return retryOnWriteRace(func() (Pinned, error) {
		pinned, err := p.Live(ctx, j, jobCache)
		if apierrors.IsNotFound(err) || err == nil && pinned.Serial != serial {
			return pinned, errSuperseded
		} else if err != nil {
			return pinned, err
		}
		if pinned.Committed {
			return pinned, pinned.checkDigests(digests)
		}
		pinned.Committed = true
		for key := range pinned.Digests {
			pinned.Digests[key] = text.Clip(digests[key], maxDigestLength)
		}
		return pinned, pinned.write(ctx, p.Client)
	})
}

const (
	maxDigestLength = 128
	// maxStaleLength keeps the event that quotes Pin.Stale within the API server's limit.
	maxStaleLength = 700
)

func (p Pinned) checkDigests(digests map[content.Key]string) error {
	for _, item := range p.Record.Revision(p.Serial).Items {
		if want, unversioned := p.Digests[item.Key]; unversioned && digests[item.Key] != want {
			return fmt.Errorf("item %q: %w", item.Name, fault.New(fault.SourceChanged,
				"the source now gives different bytes than this job's earlier pods got; "+
					"start a new job, and set sha256 to share one copy"))
		}
	}
	return nil
}

// retryOnWriteRace repeats a read followed by a conditional write, as long as another writer gets in between.
func retryOnWriteRace(try func() (Pinned, error)) (pinned Pinned, err error) {
	backoff := wait.Backoff{Steps: 8, Duration: 2 * time.Millisecond, Factor: 2, Jitter: 1}
	err = retry.OnError(backoff, kube.IsWriteRace, func() error {
		pinned, err = try()
		return err
	})
	return pinned, err
}
