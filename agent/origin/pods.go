package origin

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// ErrNoPod is why a mount can fetch no more.
var ErrNoPod error = fault.New(fault.Abandoned, "no pod on this node has the item any more")

var errMovedOn = fault.New(fault.SourceChanged, "this pod's job has moved on to another revision; replace the pod")

// Pod is one that has a mounted item.
type Pod struct {
	Claim brokerapi.Claim
	// Hold is the id of its volume's hold.
	Hold string
	// Revision decides the pod's credentials: pods of one revision have the same.
	Revision string
	Item     content.Item
}

// SharedAccess gets the credentials for an item that several pods read through one mount.
type SharedAccess struct {
	Access func(context.Context, brokerapi.AccessRequest) (brokerapi.Access, error)
	Open   Opener
	// Pods returns those that have the mount now.
	Pods func() []Pod
	// Timeout bounds one Connect.
	Timeout time.Duration

	// revision is that of the last credentials.
	revision string
}

// Connect is Config's. It stays with one revision's credentials until they are refused, and then takes the next one's.
func (a *SharedAccess) Connect(ctx context.Context, refused bool) (*Session, error) {
	ctx, cancel := context.WithTimeout(ctx, a.Timeout)
	defer cancel()
	pods := a.Pods()
	slices.SortStableFunc(pods, func(a, b Pod) int { return strings.Compare(a.Revision, b.Revision) })
	first := max(0, slices.IndexFunc(pods, func(pod Pod) bool {
		return pod.Revision > a.revision || pod.Revision == a.revision && !refused
	}))
	failure := ErrNoPod
	for _, pod := range slices.Concat(pods[first:], pods[:first]) {
		access, err := a.Access(ctx, brokerapi.AccessRequest{Claim: pod.Claim, Key: pod.Item.Key, Reading: true})
		switch reason := fault.ReasonOf(err); {
		case err == nil:
			a.revision, access.Expected = pod.Revision, source.ExpectedOf(pod.Item)
			return a.Open.Session(access)
		case reason == fault.ControllerUnavailable:
			return nil, err
		case reason == brokerapi.Superseded:
			failure = errMovedOn
		case reason != brokerapi.ClaimEnded:
			failure = err
		}
	}
	return nil, failure
}
