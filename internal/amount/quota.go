package amount

// Quota is the most of a node's cache that a namespace may hold, as an operator has written it: a size, or a share of
// the cache's capacity. An empty one, and 100%, set no limit.
type Quota string

// Check fails if the quota is not an amount.
func (q Quota) Check() error {
	_, err := Parse(string(q))
	return err
}

// Of returns the quota in bytes, for a cache of the given capacity. It returns Unlimited if there is no limit.
func (q Quota) Of(capacity int64) int64 {
	if q == "" {
		return Unlimited
	}
	parsed, err := Parse(string(q))
	if err != nil || parsed.percent == 100 {
		return Unlimited
	}
	return parsed.Of(capacity)
}

// Limits reports whether the quota sets a limit.
func (q Quota) Limits() bool { return q.Of(1) != Unlimited }
