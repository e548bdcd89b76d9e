package source

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
)

func blobsAt(paths ...string) (blobs []content.Blob) {
	for _, path := range paths {
		blobs = append(blobs, content.Blob{Path: path})
	}
	return blobs
}

func checkListing(blobs []content.Blob) error {
	slices.SortFunc(blobs, func(a, b content.Blob) int { return strings.Compare(a.Path, b.Path) })
	_, err := listing.Collect(CheckListing(listing.Of(blobs...)))
	return err
}

func TestCheckListing(t *testing.T) {
	good := blobsAt("a", "a.txt", "ab/c", "a..b/..c", "A", `back\slash`, "données/a b", strings.Repeat("n", 255))
	layers := []content.Blob{{Path: ".", Unpack: true}, {Path: ".", Unpack: true}, {Path: "ab", Unpack: true}}
	require.NoError(t, checkListing(append(good, layers...)))

	for cause, paths := range map[string][]string{
		"absolute":                    {"/a"},
		"lead out":                    {"a/../../b"},
		`empty or "."`:                {"a//b"},
		"not text":                    {"a\x00b"},
		"more than 255":               {strings.Repeat("n", 256)},
		"more than 3072":              {strings.Repeat("n/", 1536) + "n"},
		"listed twice":                {"a", "b", "a"},
		"both a file and a directory": {"a/b", "a.txt", "a"},
	} {
		requireFault(t, checkListing(blobsAt(paths...)), fault.InvalidSpec, cause)
	}
	requireFault(t, checkListing(slices.Repeat(layers[:1], content.MaxFiles+1)), fault.TooLarge, "1000000")
}
