package room

import (
	"cmp"
	"slices"
)

// step is a stage in the order of eviction between tenants.
type step int

const (
	// leftovers are worth little to anybody.
	leftovers step = iota
	unusedBeyondQuota
	unusedBeyondShare
	ownUnused
	// wantedBeyondShare comes after ownUnused, so that a scan does not evict another tenant's prefetched model.
	wantedBeyondShare
	othersUnused
	otherWanted
)

// fairOrder is the state of Snapshot.order.
type fairOrder struct {
	tenants   Tenants
	requester string
	// stored is what each tenant would have, with the requests and without the candidates that are already in order.
	stored map[string]int64
	share  int64
}

// order puts candidates in the order of eviction for some requests. They must be sorted by Compare, which stays the
// order within each tenant.
//
// A tenant's fair share is an equal part of what the cache stores and still has room for, under whichever limit.
// Only for a pod does a tenant that is beyond its share get what others have within theirs. Entries whose tenant is not
// known have no share.
func (s Snapshot) order(candidates []Candidate, requests []Request, purpose Purpose, t Tenants) []Candidate {
	if len(candidates) == 0 {
		return nil
	}
	o := t.newOrder(requests, s.budget(purpose, nil).takeAll())
	if len(o.stored) < 2 {
		return slices.DeleteFunc(slices.Clone(candidates), func(c Candidate) bool { return c.onlyBeyondShare })
	}
	var queues [][]Candidate
	at := map[string]int{}
	for _, c := range candidates {
		if _, known := at[c.Tenant]; !known {
			at[c.Tenant], queues = len(queues), append(queues, nil)
		}
		queues[at[c.Tenant]] = append(queues[at[c.Tenant]], c)
	}
	ordered := make([]Candidate, 0, len(candidates))
	for len(queues) > 0 {
		first := 0
		for i := range queues {
			if o.compare(queues[i][0], queues[first][0]) < 0 {
				first = i
			}
		}
		c := queues[first][0]
		next, _ := o.stepOf(c)
		if next == othersUnused && purpose != ForPod && purpose != forMargin && o.stored[o.requester] > o.share {
			break
		}
		c.beyondShare, queues[first] = next == wantedBeyondShare, queues[first][1:]
		if !c.onlyBeyondShare || c.beyondShare && c.Tenant != o.requester {
			ordered = append(ordered, c)
			o.stored[c.Tenant] -= c.Size.Bytes
		}
		if len(queues[first]) == 0 {
			queues = slices.Delete(queues, first, first+1)
		}
	}
	return ordered
}

func (t Tenants) newOrder(requests []Request, free int64) fairOrder {
	o, total := fairOrder{tenants: t, stored: map[string]int64{}}, free
	for namespace, tenant := range t {
		if total += tenant.Stored; tenant.Stored > 0 && namespace != "" {
			o.stored[namespace] = tenant.Stored
		}
	}
	for _, r := range requests {
		o.requester = r.Tenant
		o.stored[r.Tenant] = min(o.stored[r.Tenant]+r.Size.Beyond(r.Staged).Bytes, Unlimited)
	}
	o.share = total / int64(max(len(o.stored), 1))
	return o
}

// stepOf also returns how far the candidate's tenant is beyond the limit that decides the step.
func (o fairOrder) stepOf(c Candidate) (_ step, beyond int64) {
	stored, unused := o.stored[c.Tenant], c.Rank <= LinkedFrom
	switch tenant, known := o.tenants[c.Tenant]; {
	case c.Rank < Unused:
		return leftovers, 0
	case unused && known && stored > tenant.Quota:
		return unusedBeyondQuota, stored - tenant.Quota
	case unused && stored > o.share:
		return unusedBeyondShare, stored - o.share
	case unused && (c.Tenant == o.requester || c.Tenant == ""):
		return ownUnused, 0
	case unused:
		return othersUnused, 0
	case stored > o.share || known && stored > tenant.Quota:
		return wantedBeyondShare, stored - o.share
	}
	return otherWanted, 0
}

func (o fairOrder) compare(a, b Candidate) int {
	aStep, aBeyond := o.stepOf(a)
	bStep, bBeyond := o.stepOf(b)
	return cmp.Or(cmp.Compare(aStep, bStep), cmp.Compare(bBeyond, aBeyond), Compare(a, b))
}
