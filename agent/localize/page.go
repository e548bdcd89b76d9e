package localize

import (
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/webpage"
)

// refuseCachedPages keeps a new job from a web page that is on the disk under a file's name. Downloads refuse such
// a page, but a disk outlives releases. The entry is dropped, so that the next try asks the source.
func (w *wait) refuseCachedPages(lease *store.Lease) error {
	for i, item := range w.assignment.Revision.Items {
		if err := checkNotPage(item, lease.Entries[i].Path); fault.ReasonOf(err) == fault.AccessDenied {
			w.Store.Purge(item.Key)
			return errors.Join(err, w.Store.Release(w.ID))
		} else if err != nil {
			return err
		}
	}
	return nil
}

func checkNotPage(item content.Item, path string) error {
	if !item.OverHTTP() || item.Kind != content.File || item.OnDemand || item.SHA256 != "" || path == "" {
		return nil
	}
	uri, err := url.Parse(item.URI)
	if err != nil {
		return err
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	head, err := io.ReadAll(io.LimitReader(file, webpage.HeadSize))
	if err != nil || !(webpage.Sample{Head: head, Asked: uri.Path, Reached: uri.Path}).Unwanted(item.Name) {
		return err
	}
	return fmt.Errorf("item %q: %w", item.Name,
		fault.New(fault.AccessDenied, "the copy from %s is an HTML web page, not the file: %s", uri.Host, webpage.Remedy))
}
