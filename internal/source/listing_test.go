package source

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

func blobsAt(paths ...string) (blobs []content.Blob) {
	for _, path := range paths {
		blobs = append(blobs, content.Blob{Path: path})
	}
	return blobs
}

func TestCheckListing(t *testing.T) {
	good := blobsAt("a", "a.txt", "ab/c", "a..b/..c", "A", `back\slash`, "données/a b", strings.Repeat("n", 255))
	layers := []content.Blob{{Path: ".", Unpack: true}, {Path: ".", Unpack: true}, {Path: "ab", Unpack: true}}
	require.NoError(t, CheckListing(append(good, layers...)))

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
		requireFault(t, CheckListing(blobsAt(paths...)), fault.InvalidSpec, cause)
	}
	requireFault(t, CheckListing(make([]content.Blob, content.MaxFiles+1)), fault.TooLarge, "1000000")
}
