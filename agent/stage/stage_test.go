package stage

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestASecondCountsOnceHoweverManyWorkersThereAre(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		spent := map[Stage]time.Duration{}
		m := NewMeter(func(in Stage, took time.Duration) { spent[in] += took })
		time.Sleep(time.Hour)
		for range 4 {
			m.Enter(Source)
		}
		time.Sleep(time.Second)
		m.Move(Source, Writing)
		m.Move(Source, Idle)
		time.Sleep(4 * time.Second)
		m.Leave(Writing)
		assert.Equal(t, map[Stage]time.Duration{Source: 3 * time.Second, Writing: time.Second}, spent)
	})
}
