package placement

import (
	"slices"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/jobcache/jobcache/controllers/job"
)

// gatedCountsFor is how long a steered pod that another gate holds counts on its preferred node. That spreads a burst,
// while pods that wait in a queue for hours make no node busy.
const gatedCountsFor = 30 * time.Second

// fleet is the nodes, and the jobcache pods on each. It follows the watches, and also knows what we have only just decided.
type fleet struct {
	mu    sync.Mutex
	nodes map[string]*node
	seats map[types.UID]seat
	// dueSince has the time at which we saw a pod become due.
	dueSince map[types.UID]time.Time
	// gatedUntil has the pods that we have steered and that another gate still holds, with the time at which each
	// stops counting on its preferred node.
	gatedUntil map[types.UID]time.Time
	// liftedByOther is when we last saw a gate go that we had not lifted ourselves.
	liftedByOther time.Time
}

type node struct {
	name string
	hash uint64
	// object is nil if only a pod or a CSINode has named the node.
	object    *corev1.Node
	hasDriver bool
	// pods includes pending.
	pods, pending int32
	// replicas counts the pods of each service.
	replicas map[types.UID]int
}

func newNode(name string) *node {
	return &node{name: name, hash: xxhash.Sum64String(name), replicas: map[types.UID]int{}}
}

// seat is what one pod adds to a node's counts.
type seat struct {
	// node is empty for a pod that is on its way to none in particular.
	node    string
	pending bool
	service types.UID
	// assumed is set from our decision until the watch shows it.
	assumed bool
}

func newFleet() *fleet {
	return &fleet{
		nodes: map[string]*node{}, seats: map[types.UID]seat{},
		dueSince: map[types.UID]time.Time{}, gatedUntil: map[types.UID]time.Time{},
	}
}

// change edits a node's record, which lasts as long as it says anything. The caller holds the lock.
func (f *fleet) change(name string, edit func(*node)) {
	n := f.nodes[name]
	if n == nil {
		n = newNode(name)
		f.nodes[name] = n
	}
	edit(n)
	if n.object == nil && !n.hasDriver && n.pods == 0 {
		delete(f.nodes, name)
	}
}

func (f *fleet) seeNode(object *corev1.Node, exists bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.change(object.Name, func(n *node) {
		if n.object = nil; exists {
			n.object = object
		}
	})
}

func (f *fleet) seeDrivers(object *storagev1.CSINode, exists bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.change(object.Name, func(n *node) { n.hasDriver = exists && job.HasDriver(object) })
}

func (f *fleet) seePod(pod *corev1.Pod, exists bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if exists && Gated(pod) {
		if _, seen := f.dueSince[pod.UID]; !seen && due(pod) {
			f.dueSince[pod.UID] = time.Now()
		}
		return
	}
	_, wasDue := f.dueSince[pod.UID]
	if wasDue && exists && !f.seats[pod.UID].assumed {
		f.liftedByOther = time.Now()
	}
	delete(f.dueSince, pod.UID)
	f.unseat(pod.UID)
	stillGated := exists && len(pod.Spec.SchedulingGates) > 0
	if !stillGated {
		delete(f.gatedUntil, pod.UID)
	} else if wasDue {
		f.gatedUntil[pod.UID] = time.Now().Add(gatedCountsFor)
	}
	switch headedFor := preferredNodes(pod); {
	case !exists || job.Finished(pod):
	case stillGated && time.Now().After(f.gatedUntil[pod.UID]):
	case pod.Spec.NodeName != "":
		f.seat(pod.UID, seat{node: pod.Spec.NodeName, pending: pod.Status.Phase != corev1.PodRunning, service: serviceOf(pod)})
	case len(headedFor) > 0 && pod.DeletionTimestamp == nil && !slices.ContainsFunc(pod.Status.Conditions, job.Unschedulable):
		f.seat(pod.UID, seat{node: headedFor[0], pending: true, service: serviceOf(pod)})
	}
}

// serviceOf returns the owner that keeps a pod as one of its replicas, if there is one.
func serviceOf(pod *corev1.Pod) types.UID {
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && slices.Contains([]string{"ReplicaSet", "StatefulSet", "ReplicationController"}, owner.Kind) {
		return owner.UID
	}
	return ""
}

// waited returns how long a pod has been due, and false if there is nothing to do for it.
func (f *fleet) waited(pod types.UID) (time.Duration, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	since, waiting := f.dueSince[pod]
	return time.Since(since), waiting && !f.seats[pod].assumed
}

// quiet returns how long it is since another replica lifted a gate.
func (f *fleet) quiet() time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	return time.Since(f.liftedByOther)
}

// reserve makes a choice and counts the pod at once, so that the next pod of a burst sees it.
func (f *fleet) reserve(pod *corev1.Pod, choose func(map[string]*node) choice) choice {
	f.mu.Lock()
	defer f.mu.Unlock()
	now := time.Now()
	for uid, until := range f.gatedUntil {
		if now.After(until) {
			f.unseat(uid)
			delete(f.gatedUntil, uid)
		}
	}
	chosen := choose(f.nodes)
	if _, waiting := f.dueSince[pod.UID]; waiting {
		taken := seat{pending: true, service: serviceOf(pod), assumed: true}
		if len(chosen.nodes) > 0 {
			taken.node = chosen.nodes[0].name
		}
		f.unseat(pod.UID)
		f.seat(pod.UID, taken)
	}
	return chosen
}

// release takes back a choice that could not be written.
func (f *fleet) release(pod types.UID) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.seats[pod].assumed {
		f.unseat(pod)
	}
}

func (f *fleet) seat(pod types.UID, s seat) {
	f.seats[pod] = s
	f.count(s, 1)
}

func (f *fleet) unseat(pod types.UID) {
	f.count(f.seats[pod], -1)
	delete(f.seats, pod)
}

func (f *fleet) count(s seat, delta int32) {
	if s.node == "" {
		return
	}
	f.change(s.node, func(n *node) {
		n.pods += delta
		if s.pending {
			n.pending += delta
		}
		if s.service != "" {
			if n.replicas[s.service] += int(delta); n.replicas[s.service] == 0 {
				delete(n.replicas, s.service)
			}
		}
	})
}
