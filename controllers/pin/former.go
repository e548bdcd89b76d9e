package pin

import (
	"encoding/json"
	"slices"

	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
)

// maxFormerBytes, some 200 items, is the most that Former adds to a pin.
const maxFormerBytes = 128 << 10

// leftBehind returns what Former must be once the pin has moved. The oldest items make way.
func (p Pinned) leftBehind() (former []revision.Item) {
	items := p.Former
	if p.Settled { // or no pod has seen the record
		items = slices.Concat(p.Record.Items, items)
	}
	known := map[content.Key]bool{}
	size := 0
	for _, item := range items {
		if !item.OnDemand || known[item.Key] {
			continue
		}
		item.Blob, item.Directory, item.Classpath = nil, nil, nil // Agents have the listing.
		encoded, _ := json.Marshal(item)                          // plain data
		if size += len(encoded); size > maxFormerBytes {
			break
		}
		former, known[item.Key] = append(former, item), true
	}
	return former
}
