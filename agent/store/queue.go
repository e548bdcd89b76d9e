package store

import (
	"cmp"
	"slices"
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
)

// evictionQueue is the directories of one tenant on one disk that no pod needs, in the order of room.Compare.
type evictionQueue []*directory

func (q evictionQueue) search(dir *directory) int {
	at, _ := slices.BinarySearchFunc(q, dir, func(a, b *directory) int {
		return cmp.Or(room.Compare(a.position, b.position), cmp.Compare(a.name, b.name))
	})
	return at
}

func (q evictionQueue) candidates(yield func(room.Candidate) bool) {
	for _, dir := range q {
		candidate := dir.position
		candidate.Size = dir.size
		if !dir.pinnedLocked() && !yield(candidate) {
			return
		}
	}
}

// evictionQueues has a disk's queues by tenant.
type evictionQueues map[string]evictionQueue

func (qs evictionQueues) insert(dir *directory, position room.Candidate) {
	q := qs[position.Tenant]
	dir.position = position
	qs[position.Tenant] = slices.Insert(q, q.search(dir), dir)
}

func (qs evictionQueues) remove(dir *directory) {
	if dir.position.ID == nil {
		return
	}
	tenant := dir.position.Tenant
	at := qs[tenant].search(dir)
	qs[tenant], dir.position = slices.Delete(qs[tenant], at, at+1), room.Candidate{}
	if len(qs[tenant]) == 0 {
		delete(qs, tenant)
	}
}

// touch moves a directory to the end of its rank, if it is queued.
func (qs evictionQueues) touch(dir *directory, now time.Time) {
	if position := dir.position; position.ID != nil {
		qs.remove(dir)
		position.LastUse = now
		qs.insert(dir, position)
	}
}
