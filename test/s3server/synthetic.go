package s3server

import (
	"bufio"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

// Synthetic is an S3 server whose directories are computed, since MinIO would take long to store a million objects.
// Names and ETags are random, as Spark's are, so a listing does not compress away. An object holds its own name.
type Synthetic struct {
	// Pages and Reads count the requests for listings and for objects.
	Pages, Reads atomic.Int64
	// Allow, if set, decides whether a request may read an object.
	Allow func(request *http.Request, path string) bool
}

// Directory is a directory of a Synthetic server.
type Directory struct {
	// Name has only letters, digits and hyphens.
	Name  string
	Files int
}

var syntheticTime = time.Date(2024, 1, 1, 0, 0, 0, 0, time.UTC)

// URI returns the directory's URI.
func (d Directory) URI() string { return fmt.Sprintf("s3://synthetic/%d/%s/", d.Files, d.Name) }

// Path returns the path of the file with the given index.
func (d Directory) Path(index int) string {
	path, _ := d.file(index)
	return path
}

func (d Directory) file(index int) (path, etag string) {
	seed := fnv.New64a()
	_, _ = seed.Write([]byte(d.Name))
	random := rand.NewPCG(seed.Sum64(), uint64(index))
	path = fmt.Sprintf("batch-%04d/part-%07d-%016x%016x.snappy.parquet", index/2000, index, random.Uint64(), random.Uint64())
	return path, fmt.Sprintf("%016x%016x", random.Uint64(), random.Uint64())
}

func (s *Synthetic) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	query := request.URL.Query()
	parts := strings.SplitN(strings.TrimPrefix(request.URL.Path, "/synthetic/")+query.Get("prefix"), "/", 3)
	if len(parts) < 3 || query.Has("versions") {
		w.WriteHeader(http.StatusNotImplemented)
		return
	}
	dir := Directory{Name: parts[1]}
	dir.Files, _ = strconv.Atoi(parts[0])
	if query.Has("list-type") {
		s.Pages.Add(1)
		first, _ := strconv.Atoi(query.Get("continuation-token"))
		dir.writePage(w, first)
		return
	}
	s.Reads.Add(1)
	var batch, index int
	_, _ = fmt.Sscanf(parts[2], "batch-%d/part-%d-", &batch, &index) // Another name is not found.
	switch path, etag := dir.file(index); {
	case path != parts[2]:
		w.WriteHeader(http.StatusNotFound)
	case s.Allow != nil && !s.Allow(request, path):
		http.Error(w, "<Error><Code>AccessDenied</Code></Error>", http.StatusForbidden)
	default:
		w.Header().Set("ETag", `"`+etag+`"`)
		http.ServeContent(w, request, "object.bin", syntheticTime, strings.NewReader(path))
	}
}

func (d Directory) writePage(w http.ResponseWriter, first int) {
	page, end := bufio.NewWriterSize(w, 64<<10), min(first+1000, d.Files)
	_, _ = fmt.Fprintf(page, "<ListBucketResult><IsTruncated>%t</IsTruncated><NextContinuationToken>%d</NextContinuationToken>",
		end < d.Files, end)
	for index := first; index < end; index++ {
		path, etag := d.file(index)
		modified := syntheticTime.Add(time.Duration(index/50) * time.Second).Format(time.RFC3339)
		_, _ = fmt.Fprintf(page, `<Contents><Key>%d/%s/%s</Key><LastModified>%s</LastModified><ETag>"%s"</ETag><Size>%d</Size></Contents>`,
			d.Files, d.Name, path, modified, etag, len(path))
	}
	_, _ = page.WriteString("</ListBucketResult>")
	_ = page.Flush() // The client has gone.
}
