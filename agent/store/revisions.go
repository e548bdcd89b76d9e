package store

import "github.com/jobcache/jobcache/internal/content"

// Revisions returns the revisions through which granted holds have an entry: by job id, and then by JobCache name.
func (s *Store) Revisions(key content.Key) map[string]map[string]string {
	s.mu.Lock()
	defer s.unlock()
	byJob := map[string]map[string]string{}
	sl := s.slots[key]
	if sl == nil {
		return byJob
	}
	for h := range sl.holds {
		if h.record == nil || h.Claim.JobCache == "" {
			continue
		}
		if byJob[h.Job.ID] == nil {
			byJob[h.Job.ID] = map[string]string{}
		}
		// Holds differ only while a job moves. The greater is taken so that the same holds give the same answer.
		byJob[h.Job.ID][h.Claim.JobCache] = max(byJob[h.Job.ID][h.Claim.JobCache], h.Revision.ID)
	}
	return byJob
}
