//go:build bench

package bench

import (
	"fmt"
	"slices"
	"time"
)

// side is one way to do the work. Each call of run does it once, and says how long that took.
type side struct {
	name string
	run  func() time.Duration
}

// compare runs the sides in turns, and prints each one's median, its spread, and its ratio to the first.
func compare(title string, rounds int, sides ...side) {
	compareDuring(func(round func()) { round() }, title, rounds, sides...)
}

// compareDuring is compare with each round run by during, which sets its scene.
func compareDuring(during func(round func()), title string, rounds int, sides ...side) {
	times := make([][]time.Duration, len(sides))
	for range rounds {
		during(func() {
			for i, side := range sides {
				times[i] = append(times[i], side.run())
			}
		})
	}
	printTimes(title, sides, times)
}

// printTimes prints the result of a comparison, given each side's times.
func printTimes(title string, sides []side, times [][]time.Duration) {
	rounds := len(times[0])
	fmt.Printf("\n%s (median of %d, least to most)\n", title, rounds)
	for i, side := range sides {
		slices.Sort(times[i])
		median := times[i][rounds/2].Seconds()
		fmt.Printf("  %-34s %7.2f s  (%.2f to %.2f)  %5.2fx\n", side.name, median,
			times[i][0].Seconds(), times[i][rounds-1].Seconds(), median/times[0][rounds/2].Seconds())
	}
}
