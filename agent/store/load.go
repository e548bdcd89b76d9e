package store

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
)

// scanReaders keeps a cold disk's queue full.
const scanReaders = 32

// scan is what was found on one disk.
type scan struct {
	disk *disk
	// found has what is in each of topDirs.
	found map[string][]*directory
	// records has the hold records by holdName. Those of a newer jobcache are nil.
	records   map[string]*record
	newerOnce sync.Once
}

// scanDisk locks a disk, and reads its footprints and hold records. It walks no entry.
func scanDisk(d *disk) (*scan, error) {
	if err := d.open(); err != nil {
		return nil, err
	}
	c := &scan{disk: d, found: map[string][]*directory{}, records: map[string]*record{}}
	if newer, _ := fs.Glob(os.DirFS(d.Path), newerRoots); len(newer) > 0 {
		c.logNewer(newer[0])
	}
	for _, area := range topDirs {
		children, err := os.ReadDir(d.path(area))
		if err != nil {
			return nil, err
		}
		for _, child := range children {
			c.found[area] = append(c.found[area], newDirectory(d, area, child.Name()))
		}
	}
	for _, file := range c.found[holdsDir] {
		data, err := os.ReadFile(d.path(holdsDir, file.name))
		if err != nil && !errors.Is(err, unix.EISDIR) {
			return nil, err // The record may protect a running pod's entries, so the disk must stay offline.
		}
		r, err := decodeRecord(data)
		if errors.Is(err, errNewerFormat) {
			c.logNewer(file.name)
			c.records[strings.TrimSuffix(file.name, recordSuffix)] = nil
		} else if err == nil && file.name == holdName(r.Hold.ID)+recordSuffix {
			c.records[holdName(r.Hold.ID)] = r
		}
	}
	for _, dir := range c.found[stagingDir] {
		retention := readRetention(d.path(stagingDir, dir.name, retentionFile))
		dir.usage.Store(&usage{expiry: d.store.config.now().Add(min(retention, max(d.store.config.MaxRetention, resumeWindow)))})
	}
	var readers errgroup.Group
	readers.SetLimit(scanReaders)
	for _, dir := range c.found[entriesDir] {
		readers.Go(func() error {
			dir.damage = dir.readFootprint()
			return nil
		})
	}
	return c, readers.Wait()
}

func (c *scan) logNewer(name string) {
	c.newerOnce.Do(func() {
		c.disk.store.config.Log.Info("Cache disk has data in a newer format, which is left alone",
			"disk", c.disk.Name, "first", name)
	})
}

// readFootprint loads the footprint, the size, the usage and the pages of a committed copy.
func (dir *directory) readFootprint() error {
	// With O_NONBLOCK already set, os.OpenFile saves four system calls.
	file, err := os.OpenFile(dir.readyPath(footprintFile), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	var data bytes.Buffer
	_, readErr := data.ReadFrom(file)
	fileInfo, fileErr := file.Stat()
	dirInfo, dirErr := os.Lstat(dir.readyPath())
	dir.footprint, err = decodeFootprint(data.Bytes())
	switch err := cmp.Or(readErr, fileErr, dirErr, err); {
	case err != nil:
		return err
	case keyOfName(dir.name) != dir.footprint.Entry.Key:
		return fmt.Errorf("the footprint is that of %s", dir.footprint.Entry.Key)
	case dir.disk.damaged[dir.name]:
		return errors.New("it was damaged when its disk was left out")
	}
	dir.size = dir.footprint.diskSize(fileInfo)
	dir.usage.Store(&usage{dirInfo.ModTime(), fileInfo.ModTime()})
	if dir.footprint.Entry.OnDemand {
		dir.pages, err = dir.disk.pages.Load(dir.readyPath(pagesDir), dir.readyPath(dataName))
	}
	return err
}

// load puts scanned disks into service. Holds come first, so that nothing of theirs is taken for debris.
func load(s *Store, scans []*scan) {
	s.mu.Lock()
	defer s.unlock()
	s.holds.restoreLocked(scans)
	for _, c := range scans {
		for _, path := range c.holdDebrisLocked() {
			s.unlocked(func() { // No hold can write here yet, since the disks are not online.
				if err := removeTree(s.ctx, path); err != nil {
					s.config.Log.Error(err, "Debris of a hold stays until the next start", "path", path)
				}
			})
		}
	}
	var whole []*directory
	for _, c := range scans {
		d := c.disk
		d.offline, d.loaded, d.directories = nil, true, set[*directory]{}
		d.stateLocked() // for the capacity
		for _, dir := range slices.Concat(c.found[entriesDir], c.found[trashDir]) {
			dir.addLocked(dir.size)
			switch {
			case errors.Is(dir.damage, errNewerFormat):
				c.logNewer(dir.name)
				s.allocator.measureLocked(dir, dir.chargeLocked)
			case dir.damage != nil:
				dir.log().Error(dir.damage, "Entry is damaged")
				dir.measureAndDiscardLocked()
			case dir.area == trashDir:
				dir.measureAndDiscardLocked()
			default:
				whole = append(whole, dir)
			}
		}
	}
	s.entries.restoreLocked(whole)
	for _, c := range scans {
		c.addLeftoversLocked()
	}
	s.wakeLocked()
}

// restoreLocked makes the holds that records describe. Of several records of one hold, the newest counts.
func (t *holdTable) restoreLocked(scans []*scan) {
	var records []*record
	for _, c := range scans {
		for _, r := range c.records {
			// On a disk that was loaded before, an unknown hold is one that was released while the disk was offline.
			if r != nil && !c.disk.loaded {
				records = append(records, r)
			}
		}
	}
	slices.SortFunc(records, func(a, b *record) int { return cmp.Compare(b.Serial, a.Serial) })
	for _, r := range records {
		h := t.byID[r.Hold.ID]
		if h == nil {
			h = &hold{Hold: r.Hold, store: t.store, refusal: new(error)}
			t.byID[h.ID] = h
			for i, item := range h.Revision.Items {
				spec := item.Entry
				spec.Key = keyOfName(r.Entries[i].Name)
				h.bindLocked(item, t.store.entries.ensureLocked(spec), r.Entries[i].Hit)
			}
		}
		if h.sameRevision(r.Hold) {
			h.pinLocked(r.Pinned)
			h.record = cmp.Or(h.record, r)
		}
	}
}

// holdDebrisLocked lists the disk's records and views that belong neither to a granted hold nor to a newer jobcache.
func (c *scan) holdDebrisLocked() (debris []string) {
	granted := map[string]*hold{}
	for id, h := range c.disk.store.holds.byID {
		if h.granted() {
			granted[holdName(id)] = h
		}
	}
	for _, file := range slices.Concat(c.found[holdsDir], c.found[viewsDir]) {
		name := strings.TrimSuffix(file.name, recordSuffix)
		r, recorded := c.records[name]
		h, newer := granted[name], recorded && r == nil
		if !newer && (h == nil || file.area == holdsDir && (r == nil || !h.sameRevision(r.Hold))) {
			debris = append(debris, c.disk.path(file.area, file.name))
		}
	}
	return debris
}

// restoreLocked publishes the newest copy of each key, and shows the held entries that have none as Failed.
func (t *entryTable) restoreLocked(whole []*directory) {
	slices.SortFunc(whole, newestFirst)
	for _, dir := range whole {
		e := t.ensureLocked(dir.footprint.Entry)
		if e.ready != nil {
			dir.discardLocked()
			continue
		}
		e.restoreUsageLocked(dir)
		e.publishLocked(dir)
		t.store.unverified = append(t.store.unverified, dir)
		if e.staged != nil {
			e.staged.discardLocked()
		}
	}
	lost := errors.New("the cached copy is damaged or missing, and will be fetched again at its next use")
	for _, e := range t.byKey {
		e.showLossLocked(lost)
	}
}

// addLeftoversLocked keeps one staging of each missing entry and the packed archives of ready ones. The rest goes.
func (c *scan) addLeftoversLocked() {
	s := c.disk.store
	for _, dir := range c.found[stagingDir] {
		dir.addLocked(room.Space{})
		key := keyOfName(dir.name)
		e := s.entries.byKey[key]
		if key == "" || e != nil && (e.ready != nil || e.staged != nil) {
			dir.measureAndDiscardLocked()
			continue
		}
		if e == nil {
			e = s.entries.ensureLocked(content.Entry{Key: key})
		}
		dir.entry, e.staged = e, dir
		if len(e.holds) == 0 {
			e.expiry = dir.usage.Load().expiry
		}
		e.changedLocked()
		s.allocator.measureLocked(dir, dir.chargeLocked)
	}
	for _, dir := range c.found[packedDir] {
		dir.addLocked(room.Space{})
		var home *directory
		if e := s.entries.byKey[keyOfName(dir.name)]; e != nil {
			home = e.ready
		}
		s.allocator.measureLocked(dir, func(size room.Space) {
			dir.chargeLocked(size)
			dir.attachLocked(home)
		})
	}
}

func (dir *directory) measureAndDiscardLocked() {
	dir.store.allocator.measureLocked(dir, func(size room.Space) {
		dir.chargeLocked(size)
		dir.discardLocked()
	})
}
