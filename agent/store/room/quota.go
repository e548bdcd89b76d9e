package room

import (
	"fmt"
	"iter"
	"slices"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
)

// Tenant is one namespace's part of a node's cache, in bytes.
type Tenant struct {
	// Quota limits the sum of Pods, Prefetches and Pages. It may be Unlimited.
	Quota int64
	// Pods is the entries that its pods use or wait for, and Prefetches the further ones that it prefetches. Each counts
	// in full, whoever else holds it, and with its expected size before it is whole.
	Pods, Prefetches int64
	// Pages is those that its pods have read of on-demand entries.
	Pages int64
	// Stored is what is on the disks for it, unused entries included. Here each byte counts for one tenant.
	Stored int64
}

// Tenants has each Tenant by its namespace.
type Tenants map[string]Tenant

// Release is what a tenant must give up to stay within its quota.
type Release struct{ Pages, Prefetches int64 }

// Admit decides whether a tenant may hold more bytes. Its pages give way to anything, and its prefetches to its pods.
func (t Tenant) Admit(growth int64, purpose Purpose) (release Release, ok bool) {
	if t.Quota == Unlimited {
		return Release{}, true
	}
	if t.Pods+growth > t.Quota || purpose != ForPod && t.Pods+t.Prefetches+growth > t.Quota {
		return Release{}, false
	}
	t.Pods += growth
	return t.Excess(), true
}

// Excess returns what must go because the quota was lowered. Pods keep what they have.
func (t Tenant) Excess() Release {
	excess := max(t.Pods+t.Prefetches+t.Pages-t.Quota, 0)
	return Release{Pages: min(excess, t.Pages), Prefetches: min(max(excess-t.Pages, 0), t.Prefetches)}
}

// Refusal returns QuotaExceeded, with the figures for which Admit has refused.
func (t Tenant) Refusal(namespace string, growth int64, purpose Purpose) error {
	held, remedy := "its pods hold "+BytesText(t.Pods), "wait for its other pods here to end"
	if purpose != ForPod {
		held, remedy = fmt.Sprintf("%s and its prefetches %s", held, BytesText(t.Prefetches)), "prefetch less"
	}
	if growth > t.Quota {
		remedy = "use smaller items or fetchPolicy OnDemand"
	}
	return fault.New(fault.QuotaExceeded, "namespace %q needs %s more of this node's cache, where %s of a quota of %s: "+
		"%s, or ask the cluster's operator to raise the namespace's annotation %s",
		namespace, BytesText(growth), held, BytesText(t.Quota), remedy, v1alpha1.AnnotationQuota)
}

// Oldest returns the first candidates of some queues together, as many as have the bytes.
func Oldest(queues []iter.Seq[Candidate], bytes int64) []Candidate {
	first := func(queue iter.Seq[Candidate]) (taken []Candidate) {
		var sum int64
		for c := range queue {
			if sum >= bytes {
				break
			}
			taken, sum = append(taken, c), sum+c.Size.Bytes
		}
		return taken
	}
	var merged []Candidate
	for _, queue := range queues {
		merged = append(merged, first(queue)...)
	}
	slices.SortStableFunc(merged, Compare)
	return first(slices.Values(merged))
}
