package hadoop

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/jobcache/jobcache/internal/fault"
)

// searchTimeout is how long the NameNodes, and the KDC, get for their first answer.
const searchTimeout = 9 * time.Second

// If a call is cancelled after waiting suspectAfter, the active NameNode is looked for again. Otherwise, callers
// with short timeouts would never leave a NameNode that hangs.
const suspectAfter = 3 * time.Second

// nameNodes sends calls to whichever of a cluster's NameNodes is active.
type nameNodes struct {
	addresses []string
	// probe succeeds on an active NameNode only.
	probe func(ctx context.Context, nameNode string) error
	// lifetime bounds a search, which outlives any one of the callers that wait for it.
	lifetime context.Context

	active   atomic.Pointer[string]
	searches singleflight.Group
}

// do runs call, and once more after a new search if the NameNode has failed, become standby or dropped an
// idle connection.
func (n *nameNodes) do(ctx context.Context, call func(nameNode string) error) error {
	for retried := false; ; retried = true {
		nameNode, err := n.find(ctx)
		if err != nil {
			return err
		}
		began := time.Now()
		err = call(*nameNode)
		if err != nil && ctx.Err() != nil {
			if time.Since(began) >= suspectAfter {
				n.active.CompareAndSwap(nameNode, nil)
			}
			return ctx.Err()
		}
		if fault.ReasonOf(err) != fault.SourceUnavailable || retried {
			return err
		}
		n.active.CompareAndSwap(nameNode, nil)
	}
}

func (n *nameNodes) find(ctx context.Context) (*string, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if active := n.active.Load(); active != nil {
		return active, nil
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case found := <-n.searches.DoChan("", func() (any, error) { return n.search() }):
		return found.Val.(*string), found.Err
	}
}

// search asks all at once, so that a dead NameNode costs no time while another is active.
func (n *nameNodes) search() (*string, error) {
	ctx, cancel := context.WithTimeout(n.lifetime, searchTimeout)
	defer cancel()
	failures := make([]error, len(n.addresses))
	answered := make(chan int, len(n.addresses))
	for i, address := range n.addresses {
		go func() {
			failures[i] = n.probe(ctx, address)
			answered <- i
		}()
	}
	for range n.addresses {
		if i := <-answered; failures[i] == nil {
			active := n.addresses[i]
			n.active.Store(&active)
			return &active, nil
		}
	}
	return nil, n.explain(failures)
}

func (n *nameNodes) explain(failures []error) error {
	var causes []string
	for i, err := range failures {
		if errors.Is(err, context.DeadlineExceeded) && fault.ReasonOf(err) == fault.Internal {
			err = fault.New(fault.SourceUnavailable,
				"the NameNode %s did not answer in %s: check the address, and that it is up", n.addresses[i], searchTimeout)
		}
		if len(failures) == 1 || fault.ReasonOf(err) != fault.SourceUnavailable {
			return err
		}
		causes = append(causes, err.Error())
	}
	return fault.New(fault.SourceUnavailable, "no NameNode is active: %s", strings.Join(causes, "; "))
}
