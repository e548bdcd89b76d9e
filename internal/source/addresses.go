package source

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"time"
)

const (
	// chosenTimeout is how long a chosen address may take to accept a connection, before all are tried in order.
	chosenTimeout = time.Second
	// An address is passed over for this many connections after one of its own was slow, or could not be made.
	slowPenalty, failurePenalty = 16, 1 << 20
	// maxAddresses bounds the memory for a host whose addresses keep changing, as S3's do.
	maxAddresses = 1024
)

// Addresses spreads one download's connections over its hosts' addresses, and avoids those that have been slow.
// The zero value is ready to use.
type Addresses struct {
	mu sync.Mutex
	// load counts the connections that were made to each address, and its penalties.
	load map[netip.Addr]int
}

type addressesKey struct{}

// Context returns a context with which a Network lets a choose the address.
func (a *Addresses) Context(ctx context.Context) context.Context {
	return context.WithValue(ctx, addressesKey{}, a)
}

// Slow notes that a connection to the address was slow.
func (a *Addresses) Slow(address netip.Addr) { a.add(address.Unmap(), slowPenalty) }

func (a *Addresses) add(address netip.Addr, load int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.addLocked(address, load)
}

func (a *Addresses) addLocked(address netip.Addr, load int) {
	if a.load == nil || len(a.load) > maxAddresses {
		a.load = map[netip.Addr]int{}
	}
	a.load[address] += load
}

// choose returns the least loaded of a host's addresses. It keeps to the family of the first, which the system prefers.
// It reports false if all of those have failed.
func (a *Addresses) choose(all []netip.Addr) (netip.Addr, bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	chosen := all[0].Unmap()
	for _, address := range all {
		if address = address.Unmap(); address.Is4() == chosen.Is4() && a.load[address] < a.load[chosen] {
			chosen = address
		}
	}
	a.addLocked(chosen, 1)
	return chosen, a.load[chosen] < failurePenalty
}

// dialChosen is dialer.DialContext, but first tries the address that the context's Addresses chooses.
func dialChosen(ctx context.Context, dialer *net.Dialer, network, host, port string) (net.Conn, error) {
	if addresses, ok := ctx.Value(addressesKey{}).(*Addresses); ok {
		all, err := dialer.Resolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return nil, err
		}
		if len(all) == 1 {
			return dialer.DialContext(ctx, network, net.JoinHostPort(all[0].Unmap().String(), port))
		}
		if chosen, works := addresses.choose(all); works {
			hurried := *dialer
			hurried.Timeout = chosenTimeout
			if conn, err := hurried.DialContext(ctx, network, net.JoinHostPort(chosen.String(), port)); err == nil {
				return conn, nil
			}
			addresses.add(chosen, failurePenalty)
		}
	}
	return dialer.DialContext(ctx, network, net.JoinHostPort(host, port))
}
