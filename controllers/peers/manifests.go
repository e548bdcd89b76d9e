package peers

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/internal/content"
)

// trustedManifest returns the digest that pieces are checked against, or "" if there is none yet.
// A recorded manifest stays the trusted one. Until there is one, it is that of a node which was sent to the origin.
func (members line) trustedManifest() string {
	var best member
	for _, m := range members {
		if m.manifest == "" || !m.recorded && !m.fromOrigin {
			continue
		}
		// The order of the digests only makes every replica choose the same.
		if best.manifest == "" || m.recorded && !best.recorded || m.recorded == best.recorded && m.manifest < best.manifest {
			best = m
		}
	}
	return best.manifest
}

// RecordManifests writes the trusted manifest's digest on the CacheEntry of each node that has it, until ctx ends.
// The trust then outlasts the copy on the node that went to the origin. Only the leader runs it.
func (l *Lines) RecordManifests(ctx context.Context) error {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		l.mu.Lock()
		keys := l.unrecorded.UnsortedList()
		l.unrecorded.Clear()
		l.mu.Unlock()
		for _, key := range keys {
			if err := l.recordManifest(ctx, content.Key(key)); err != nil {
				log.FromContext(ctx).V(1).Info("Could not record an entry's manifest", "key", key, "error", err)
				l.mu.Lock()
				l.unrecorded.Insert(key)
				l.mu.Unlock()
			}
		}
	}, time.Second)
	return nil
}

func (l *Lines) recordManifest(ctx context.Context, key content.Key) error {
	members := l.lineOf(key)
	trusted := members.trustedManifest()
	for node, m := range members {
		if trusted == "" || m.manifest != trusted || m.recorded {
			continue
		}
		if _, err := l.annotate(ctx, node, key, map[string]string{annotationManifest: trusted}); client.IgnoreNotFound(err) != nil {
			return err
		}
	}
	return nil
}
