package origin

// Count has the number of requests received and of bytes sent.
type Count struct {
	// Requests includes those that were refused.
	Requests int64
	// Bytes counts only the bodies of files, as they are handed to the network. It includes one-byte probes.
	Bytes int64
}

func (c Count) plus(other Count) Count {
	return Count{Requests: c.Requests + other.Requests, Bytes: c.Bytes + other.Bytes}
}

type route struct{ path, client string }

func (s *Server) count(key route, more Count) {
	s.locked(func() { s.counts[key] = s.counts[key].plus(more) })
}

// SentByClient returns a path's counts by the client's IP address. The path "" stands for all.
func (s *Server) SentByClient(name string) map[string]Count {
	s.mu.Lock()
	defer s.mu.Unlock()
	counts := map[string]Count{}
	for key, count := range s.counts {
		if name == "" || key.path == clean(name) {
			counts[key.client] = counts[key.client].plus(count)
		}
	}
	return counts
}

// Sent returns a path's count over all clients. The path "" stands for all.
func (s *Server) Sent(name string) Count {
	var total Count
	for _, count := range s.SentByClient(name) {
		total = total.plus(count)
	}
	return total
}

// ResetCounts starts all counts again from zero.
func (s *Server) ResetCounts() { s.locked(func() { clear(s.counts) }) }
