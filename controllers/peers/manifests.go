package peers

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/internal/content"
)

// trustedManifest returns the digest of the manifest that pieces are checked against, or "" if there is none yet. Once
// a manifest is recorded, it stays the trusted one. Until then, the manifest of a node that the controller sent to the
// origin is trusted.
func (members memberSet) trustedManifest() string {
	var best member
	for _, m := range members {
		if m.manifest == "" || !m.recorded && !m.fromOrigin {
			continue
		}
		// Ties are broken by digest, so that every replica chooses the same manifest.
		winsTie := m.recorded == best.recorded && m.manifest < best.manifest
		if best.manifest == "" || m.recorded && !best.recorded || winsTie {
			best = m
		}
	}
	return best.manifest
}

// RecordManifests writes the trusted manifest's digest on the CacheEntry of each node that has it, until ctx ends. The
// manifest then stays trusted after the node that downloaded from the origin has lost its copy. It runs on the leader.
func (t *Tracker) RecordManifests(ctx context.Context) error {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		t.mu.Lock()
		keys := t.unrecorded.UnsortedList()
		t.unrecorded.Clear()
		t.mu.Unlock()
		for _, key := range keys {
			if err := t.recordManifest(ctx, content.Key(key)); err != nil {
				log.FromContext(ctx).V(1).Info("Could not record an entry's manifest", "key", key, "error", err)
				t.mu.Lock()
				t.unrecorded.Insert(key)
				t.mu.Unlock()
			}
		}
	}, time.Second)
	return nil
}

func (t *Tracker) recordManifest(ctx context.Context, key content.Key) error {
	members := t.membersOf(key)
	trusted := members.trustedManifest()
	for node, m := range members {
		if trusted == "" || m.manifest != trusted || m.recorded {
			continue
		}
		_, err := t.annotate(ctx, node, key, map[string]string{annotationManifest: trusted})
		if client.IgnoreNotFound(err) != nil {
			return err
		}
	}
	return nil
}
