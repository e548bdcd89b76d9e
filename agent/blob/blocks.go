package blob

import (
	"io"
	"time"
)

const (
	// BlockSize is the most bytes that ReadBlocks hands over at once.
	BlockSize = len(buffer{})
	// A block that has been gathering for maxGather is handed over early, in a multiple of partSize.
	// That multiple suits both the disk and the hash.
	maxGather, partSize = 25 * time.Millisecond, 16 << 10
)

// ReadBlocks reads a response, and hands it to use in large blocks, since small writes cost more.
// While followed is true it does not wait long for a block to fill, or each node would add that wait for the next.
// It returns use's error or the response's, which is io.EOF at its end.
func ReadBlocks(response io.Reader, followed func() bool, use func([]byte) error) error {
	pooled := buffers.Get().(*buffer)
	defer buffers.Put(pooled)
	for filled, began := 0, time.Now(); ; {
		n, err := response.Read(pooled[filled:])
		filled += n
		ready := filled
		if err == nil && filled < BlockSize {
			if filled < partSize || time.Since(began) < maxGather {
				continue
			}
			if began = time.Now(); followed == nil || !followed() {
				continue
			}
			ready -= filled % partSize
		}
		if useErr := use(pooled[:ready]); useErr != nil {
			return useErr
		}
		if err != nil {
			return err
		}
		filled, began = copy(pooled[:], pooled[ready:filled]), time.Now()
	}
}
