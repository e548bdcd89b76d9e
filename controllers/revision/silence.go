package revision

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// An HTTP server may take minutes to answer, and a retry would only make it start over, so a check waits. But the
// server may also have hung. The code here cancels the wait when it is of no use, and otherwise reports it.

const (
	// silenceLimit is how long a server may be silent before the item falls back on its last version, or the status
	// reports the wait.
	silenceLimit = 30 * time.Second
	// silencePoll is how often a waiting check decides whether to keep waiting.
	silencePoll = 2 * time.Second
)

var errEdited = errors.New("the JobCache was edited or deleted during its check")

// silenceWatch watches the items of one check.
type silenceWatch struct {
	checker  *Checker
	jobCache *v1alpha1.JobCache
	started  time.Time
	reported sync.Once
}

type sentRequest struct {
	host string
	at   time.Time
}

// run calls ask. It cancels the call if the JobCache is edited, or if the server is silent and the item can use its
// last version.
func (w *silenceWatch) run(ctx context.Context, request *Request, secrets string, ask func(context.Context) error) error {
	asking, cancel := context.WithCancel(ctx)
	defer cancel()
	var last atomic.Pointer[sentRequest]
	done := make(chan error, 1)
	go func() {
		done <- ask(source.OnRequestSent(asking, func(host string) { last.Store(&sentRequest{host, time.Now()}) }))
	}()
	ticker := time.NewTicker(silencePoll)
	defer ticker.Stop()
	for handled := false; ; {
		select {
		case err := <-done:
			return err
		case <-ticker.C:
		}
		var cause error
		switch sent := last.Load(); {
		case sent == nil:
		case w.edited(ctx):
			cause = errEdited
		case !handled && time.Since(sent.at) >= silenceLimit:
			handled = true
			cause = w.onSilence(ctx, request, secrets, sent.host)
		}
		if cause != nil {
			cancel()
			if <-done != nil {
				return cause
			}
			return nil
		}
	}
}

// edited reports whether the JobCache was edited or deleted. It confirms a difference with the API server, because the
// informer cache may just be behind.
func (w *silenceWatch) edited(ctx context.Context) bool {
	differs := func(reader client.Reader) bool {
		var now v1alpha1.JobCache
		err := reader.Get(ctx, client.ObjectKeyFromObject(w.jobCache), &now)
		return client.IgnoreNotFound(err) == nil && (now.UID != w.jobCache.UID || now.Generation != w.jobCache.Generation)
	}
	return differs(w.checker.Resolver.Client) && differs(w.checker.Resolver.Client.Live)
}

// onSilence returns an error, which ends the wait, if the item can use its last version. Otherwise it reports in the
// status that the check is still waiting.
func (w *silenceWatch) onSilence(ctx context.Context, request *Request, secrets, host string) error {
	jc := w.jobCache
	silent := fault.New(fault.SourceUnavailable, "%s took the request, and has sent nothing for %v", host, silenceLimit)
	if last, _ := w.checker.lastFoundWith(ctx, jc, secrets); last != nil {
		if at, _ := w.checker.lastVersion(jc, last, request, w.started); at >= 0 {
			return fmt.Errorf("%w: check the server", silent)
		}
	}
	w.reported.Do(func() {
		outcome := Outcome{JobCache: jc, Started: w.started, LastSeen: map[string]time.Time{}}
		outcome.Err = request.failure(fmt.Errorf("%w: the check waits for up to %v, "+
			"in case it is preparing the file; if it is not, check the server", silent, source.FirstByteTimeout))
		for _, item := range jc.Status.Items {
			outcome.LastSeen[item.Name] = lastSeen(jc, item.Name)
		}
		w.checker.Report(ctx, outcome)
	})
	return nil
}
