package ondemand

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestALateReadDoesNotRestartReadAhead(t *testing.T) {
	const length, late = 256 << 10, 400
	var all streams
	read := func(number int64) *stream {
		s := all.follow(&node{}, number*length, length)
		s.missed = true
		return s
	}
	reader := read(0)
	for number := int64(1); number < late+3; number++ {
		if number != late {
			read(number)
		}
	}
	read(late + 3)
	assert.NotSame(t, reader, read(late))
	for number := int64(late + 4); number < late+100; number++ {
		assert.Same(t, reader, read(number))
	}
	assert.EqualValues(t, maxAhead, all.window(reader, 1))
}
