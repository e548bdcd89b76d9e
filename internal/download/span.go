package download

const (
	// oneRequest is the size up to which a blob is not split.
	oneRequest = 2 * PieceSize
	// maxRangePieces gives the 16 MiB ranges that object stores like best.
	maxRangePieces = 4
	// minRounds keeps ranges short enough that the prefix grows in several steps, not one at the end.
	minRounds = 4
)

// span is a run of whole pieces that one connection at a time fills in order.
type span struct {
	// end is negative if the blob's size is unknown. The bytes from start to pos are in the file and in hasher.
	start, pos, end int64
	hasher          pieceHasher
	finished        bool
	// For other nodes: hashed is the hasher's whole pieces, and loose counts bytes after pos that no hash has matched yet.
	hashed Pieces
	loose  int64
}

// resumeAt is where the next request starts. If no byte may be left, it asks for the last one again,
// as only a read that ends well vouches for those before it.
func (s *span) resumeAt() int64 {
	if s.pos > s.start && s.pos >= s.end {
		return s.pos - 1
	}
	return s.pos
}

// plan covers the pieces that have no hash yet.
func plan(size int64, pieces Pieces) []*span {
	length := PieceSize * int64(min(max(len(pieces)/(MaxRanges*minRounds), 1), maxRangePieces))
	var spans []*span
	var last *span
	for i, hash := range pieces {
		if hash != (Hash{}) {
			continue
		}
		start := int64(i) * PieceSize
		if last == nil || last.end != start || last.end-last.start == length {
			last = &span{start: start, pos: start}
			spans = append(spans, last)
		}
		last.end = min(start+PieceSize, size)
	}
	return spans
}
