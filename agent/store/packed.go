package store

// DropPacked deletes the packed archives of a copy, which stays in service.
func (s *Store) DropPacked(files Files) {
	s.mu.Lock()
	defer s.unlock()
	e := s.entries.byKey[files.Entry.Key]
	if e != nil && e.packed != nil && e.packed.disk.path(packedDir, e.packed.name) == files.PackedDir {
		s.deleter.discardLocked(e.packed)
	}
}
