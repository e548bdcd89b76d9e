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

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
)

// gatedPodCountsFor is how long a pod counts on its preferred node while another controller's gate still holds it. That
// is long enough to spread a burst, but a pod that is queued for hours does not make a node look busy.
const gatedPodCountsFor = 30 * time.Second

// nodeCache tracks the nodes, and how many jobcache pods each has or is about to get. Like kube-scheduler's cache, it
// follows the watches, and also counts a pod as soon as a node has been chosen for it.
type nodeCache struct {
	mu    sync.Mutex
	nodes map[string]*node
	pods  map[types.UID]assumedPod
	// readySince has the time at which each gated pod was first seen to be ready for placement.
	readySince map[types.UID]time.Time
	// gatedUntil has the placed pods that another gate still holds, and the time at which each stops counting on its
	// preferred node.
	gatedUntil map[types.UID]time.Time
	// ungatedByOther is when another replica was last seen to remove our gate from a pod.
	ungatedByOther time.Time
}

type node struct {
	name string
	hash uint64
	// object is nil if the node is known only from a pod or a CSINode.
	object    *corev1.Node
	hasDriver bool
	// room is nil until the node's agent has reported.
	room *room
	// pods counts all of the node's jobcache pods, and pending those of them that are not running yet.
	pods, pending int32
	// replicas counts the pods of each service.
	replicas map[types.UID]int
}

func newNode(name string) *node {
	return &node{name: name, hash: xxhash.Sum64String(name), replicas: map[types.UID]int{}}
}

// assumedPod is a pod that counts on a node: the one it is bound to, or else its first preferred node.
type assumedPod struct {
	// node is empty for a pod with no preferred node.
	node    string
	pending bool
	service types.UID
	// unconfirmed is true from our choice of a node until the watch shows the pod without its gate.
	unconfirmed bool
}

func newNodeCache() *nodeCache {
	return &nodeCache{
		nodes: map[string]*node{}, pods: map[types.UID]assumedPod{},
		readySince: map[types.UID]time.Time{}, gatedUntil: map[types.UID]time.Time{},
	}
}

// editNode changes a node's record, creating it if needed and deleting it once it is empty. The caller holds the lock.
func (c *nodeCache) editNode(name string, edit func(*node)) {
	n := c.nodes[name]
	if n == nil {
		n = newNode(name)
		c.nodes[name] = n
	}
	edit(n)
	if n.object == nil && !n.hasDriver && n.room == nil && n.pods == 0 {
		delete(c.nodes, name)
	}
}

func (c *nodeCache) updateNode(object *corev1.Node, exists bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.editNode(object.Name, func(n *node) {
		n.object = nil
		if exists {
			n.object = object
		}
	})
}

func (c *nodeCache) updateCSINode(object *storagev1.CSINode, exists bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.editNode(object.Name, func(n *node) { n.hasDriver = exists && job.HasDriver(object) })
}

func (c *nodeCache) updateRoom(report *v1alpha1.NodeCache, exists bool) {
	var reported *room
	if exists {
		reported = roomOf(report)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.editNode(report.Name, func(n *node) { n.room = reported })
}

func (c *nodeCache) updatePod(pod *corev1.Pod, exists bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if exists && Gated(pod) {
		if _, seen := c.readySince[pod.UID]; !seen && readyToPlace(pod) {
			c.readySince[pod.UID] = time.Now()
		}
		return
	}
	_, wasReady := c.readySince[pod.UID]
	if wasReady && exists && !c.pods[pod.UID].unconfirmed {
		c.ungatedByOther = time.Now()
	}
	delete(c.readySince, pod.UID)
	c.removePod(pod.UID)
	stillGated := exists && len(pod.Spec.SchedulingGates) > 0
	if !stillGated {
		delete(c.gatedUntil, pod.UID)
	} else if wasReady {
		c.gatedUntil[pod.UID] = time.Now().Add(gatedPodCountsFor)
	}
	switch preferredNames := preferredNodes(pod); {
	case !exists || job.Finished(pod):
		// The pod no longer counts anywhere.
	case stillGated && time.Now().After(c.gatedUntil[pod.UID]):
		// The pod is queued behind another gate, and counts again once that is removed.
	case pod.Spec.NodeName != "":
		pending := pod.Status.Phase != corev1.PodRunning
		c.addPod(pod.UID, assumedPod{node: pod.Spec.NodeName, pending: pending, service: serviceOf(pod)})
	case len(preferredNames) > 0 && pod.DeletionTimestamp == nil &&
		!slices.ContainsFunc(pod.Status.Conditions, job.Unschedulable):
		c.addPod(pod.UID, assumedPod{node: preferredNames[0], pending: true, service: serviceOf(pod)})
	}
}

// serviceOf returns the UID of the owner that keeps the pod as one of its replicas, or "" if there is none.
func serviceOf(pod *corev1.Pod) types.UID {
	owner := metav1.GetControllerOfNoCopy(pod)
	if owner != nil && slices.Contains([]string{"ReplicaSet", "StatefulSet", "ReplicationController"}, owner.Kind) {
		return owner.UID
	}
	return ""
}

// waited returns how long a pod has been ready for placement. It returns false if the pod does not need placing.
func (c *nodeCache) waited(pod types.UID) (time.Duration, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	since, waiting := c.readySince[pod]
	return time.Since(since), waiting && !c.pods[pod].unconfirmed
}

// sinceOtherUngated returns the time since another replica last removed our gate from a pod.
func (c *nodeCache) sinceOtherUngated() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Since(c.ungatedByOther)
}

// assume calls choose and immediately counts the pod on the chosen node, so that the next pod of a burst sees it there.
func (c *nodeCache) assume(pod *corev1.Pod, choose func(map[string]*node) choice) choice {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	for uid, until := range c.gatedUntil {
		if now.After(until) {
			c.removePod(uid)
			delete(c.gatedUntil, uid)
		}
	}
	chosen := choose(c.nodes)
	if _, waiting := c.readySince[pod.UID]; waiting {
		assumption := assumedPod{pending: true, service: serviceOf(pod), unconfirmed: true}
		if len(chosen.nodes) > 0 {
			assumption.node = chosen.nodes[0].name
		}
		c.removePod(pod.UID)
		c.addPod(pod.UID, assumption)
	}
	return chosen
}

// forget undoes assume, after the choice could not be written to the pod.
func (c *nodeCache) forget(pod types.UID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pods[pod].unconfirmed {
		c.removePod(pod)
	}
}

func (c *nodeCache) addPod(uid types.UID, pod assumedPod) {
	c.pods[uid] = pod
	c.count(pod, 1)
}

func (c *nodeCache) removePod(pod types.UID) {
	c.count(c.pods[pod], -1)
	delete(c.pods, pod)
}

func (c *nodeCache) count(pod assumedPod, delta int32) {
	if pod.node == "" {
		return
	}
	c.editNode(pod.node, func(n *node) {
		n.pods += delta
		if pod.pending {
			n.pending += delta
		}
		if pod.service != "" {
			n.replicas[pod.service] += int(delta)
			if n.replicas[pod.service] == 0 {
				delete(n.replicas, pod.service)
			}
		}
	})
}
