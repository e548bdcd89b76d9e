// Package amount reads sizes as operators write them.
package amount

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// Unlimited is more than any disk has, and small enough that sums do not overflow.
const Unlimited = 1 << 55

// Amount is a number of bytes, or a share of a filesystem. Its zero value is no bytes.
type Amount struct {
	bytes   int64
	percent float64
}

// Bytes returns an Amount of n bytes.
func Bytes(n int64) Amount { return Amount{bytes: min(max(n, 0), Unlimited)} }

// Percent returns an Amount that is a share.
func Percent(percent float64) Amount { return Amount{percent: percent} }

// Parse reads a size such as "500Gi", "500G", "500GB" or "1048576", or a share such as "50%".
func Parse(text string) (Amount, error) {
	trimmed := strings.TrimSpace(text)
	if number, isShare := strings.CutSuffix(trimmed, "%"); isShare {
		percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
		if err != nil || math.IsNaN(percent) || percent < 0 || percent > 100 {
			return Amount{}, fmt.Errorf("%q is not a share from 0%% to 100%%", text)
		}
		return Percent(percent), nil
	}
	// The parser drops commas, and would read "1,5Ti" as 15Ti.
	bytes, err := humanize.ParseBytes(trimmed)
	if err != nil || strings.Contains(trimmed, ",") {
		return Amount{}, fmt.Errorf("%q is not an amount: write a size such as 500Gi or 1.5T, or a share such as 50%%", text)
	}
	if bytes > Unlimited {
		return Amount{}, fmt.Errorf("%q is more than the limit of %s", text, humanize.IBytes(Unlimited))
	}
	return Amount{bytes: int64(bytes)}, nil
}

// Of returns the amount in bytes, on a filesystem of the given size.
func (a Amount) Of(filesystemBytes int64) int64 {
	return a.bytes + int64(float64(filesystemBytes)*a.percent/100)
}
