package localize

import (
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/jobcache/jobcache/agent/mount"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
)

// summary is the file that tells a pod what its volume holds.
// It is written only once the job's pin is committed, so it also shows that a view may be mounted.
type summary struct {
	Format   int           `json:"format"`
	Revision string        `json:"revision"`
	Items    []summaryItem `json:"items"`
}

type summaryItem struct {
	Name      string `json:"name"`
	URI       string `json:"uri"`
	Version   string `json:"version"`
	SizeBytes int64  `json:"sizeBytes"`
}

func writeSummary(revision content.Revision, lease *store.Lease) error {
	m := summary{Format: 1, Revision: revision.ID}
	for i, item := range revision.Items {
		m.Items = append(m.Items, summaryItem{Name: item.Name, URI: item.URI, Version: item.Version, SizeBytes: lease.Entries[i].Size})
	}
	data, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(lease.ViewDir, v1alpha1.ManifestName), append(data, '\n'), content.FileMode)
}

// hasSummary is false for one that a crash or a power loss cut short.
func hasSummary(lease *store.Lease) bool {
	data, err := os.ReadFile(filepath.Join(lease.ViewDir, v1alpha1.ManifestName))
	return err == nil && json.Valid(data)
}

func (w *wait) attach(revision content.Revision, lease *store.Lease) (err error) {
	entries := make([]mount.Entry, len(revision.Items))
	for i, item := range revision.Items {
		entries[i] = mount.Entry{Name: item.Name, Path: lease.Entries[i].Path}
		if item.OnDemand || entries[i].Path == "" {
			if entries[i].Path, err = w.OnDemand.Mount(w.Claim, item); err != nil {
				return err
			}
		}
	}
	return mount.Attach(lease.ViewDir, entries, w.Target)
}
