package store

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
)

// scanReaders keeps a cold disk's queue full.
const scanReaders = 32

// scan is what was found on one disk.
type scan struct {
	disk   *disk
	lock   *os.File
	device uint64
	// names lists each of topDirs. The slices below are in the same order as the names of their area.
	names      map[string][]string
	entries    []scannedEntry
	records    []scannedRecord
	retentions []time.Duration
	// newer lists what a newer jobcache has written.
	newer []string
}

type scannedEntry struct {
	dir  *directory
	size room.Space
	err  error
}

type scannedRecord struct {
	record *record
	err    error
}

// scanDisk locks a disk, and reads its footprints and hold records. It walks no entry.
func scanDisk(d *disk) (*scan, error) {
	lock, err := d.open()
	if err != nil {
		return nil, err
	}
	c := &scan{disk: d, lock: lock, names: map[string][]string{}}
	if err := c.read(); err != nil {
		_ = lock.Close()
		return nil, err
	}
	return c, nil
}

func (c *scan) read() error {
	d := c.disk
	root, err := c.lock.Stat()
	if err != nil {
		return err
	}
	c.device = root.Sys().(*syscall.Stat_t).Dev
	for _, area := range topDirs {
		c.names[area], err = namesIn(d.path(area))
		if err != nil {
			return err
		}
	}
	for _, name := range c.names[stagingDir] {
		c.retentions = append(c.retentions, readRetention(d.path(stagingDir, name, retentionFile)))
	}
	neighbours, _ := namesIn(d.Path)
	for _, name := range neighbours {
		number, ours := strings.CutPrefix(name, rootPrefix)
		if version, _ := strconv.Atoi(number); ours && version > formatVersion {
			c.newer = append(c.newer, name)
		}
	}

	var readers errgroup.Group
	readers.SetLimit(scanReaders)
	c.entries = make([]scannedEntry, len(c.names[entriesDir]))
	for i, name := range c.names[entriesDir] {
		readers.Go(func() error {
			found := &c.entries[i]
			found.dir = newDirectory(d, entriesDir, name)
			found.size, found.err = found.dir.readFootprint()
			return nil
		})
	}
	c.records = make([]scannedRecord, len(c.names[holdsDir]))
	for i, name := range c.names[holdsDir] {
		readers.Go(func() error {
			data, err := os.ReadFile(d.path(holdsDir, name))
			if err != nil && !errors.Is(err, unix.EISDIR) {
				return err // The record may protect a running pod's entries, so the disk must stay offline.
			}
			r, err := decodeRecord(data)
			c.records[i].err = err
			if err == nil && name == holdName(r.Hold.ID)+recordSuffix {
				c.records[i].record = r
			}
			return nil
		})
	}
	return readers.Wait()
}

// readFootprint loads the footprint, the usage and the pages of a committed copy, and returns its size.
func (dir *directory) readFootprint() (size room.Space, err error) {
	// With O_NONBLOCK already set, os.OpenFile saves four system calls.
	file, err := os.OpenFile(dir.readyPath(footprintFile), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return size, err
	}
	defer file.Close()
	var data bytes.Buffer
	_, readErr := data.ReadFrom(file)
	fileInfo, fileErr := file.Stat()
	dirInfo, dirErr := os.Lstat(dir.readyPath())
	if err := cmp.Or(readErr, fileErr, dirErr); err != nil {
		return size, err
	}
	dir.footprint, err = decodeFootprint(data.Bytes())
	if err != nil {
		return size, err
	}
	if keyOfName(dir.name) != dir.footprint.Entry.Key {
		return size, fmt.Errorf("the footprint is that of %s", dir.footprint.Entry.Key)
	}
	dir.usage.Store(&usage{dirInfo.ModTime(), fileInfo.ModTime()})
	dir.pages, err = dir.loadPages()
	return dir.footprint.diskSize(fileInfo), err
}

// load puts scanned disks into service. Holds come first, so that nothing of theirs is taken for debris.
func load(s *Store, scans []*scan) {
	var debris []string
	s.locked(func() {
		s.holds.restoreLocked(scans)
		for _, c := range scans {
			debris = append(debris, c.holdDebrisLocked()...)
		}
	})
	// No hold can write here yet, since the disks are not online.
	for _, path := range debris {
		if err := removeTree(s.ctx, path); err != nil {
			s.config.Log.Error(err, "Debris of a hold stays until the next start", "path", path)
		}
	}

	s.mu.Lock()
	defer s.unlock()
	var whole []*directory
	for _, c := range scans {
		d := c.disk
		d.lock, d.device, d.offline, d.loaded = c.lock, c.device, nil, true
		d.directories, d.paged = set[*directory]{}, set[*directory]{}
		d.stateLocked() // for the capacity
		whole = append(whole, c.addEntriesLocked()...)
	}
	s.entries.restoreLocked(whole)
	for _, c := range scans {
		c.addLeftoversLocked()
		if len(c.newer) > 0 {
			s.config.Log.Info("Cache disk has data in a newer format, which is left alone",
				"disk", c.disk.Name, "paths", len(c.newer), "first", slices.Min(c.newer))
		}
	}
	s.wakeLocked()
}

// restoreLocked makes the holds that records describe. Of several records of one hold, the newest counts.
func (t *holdTable) restoreLocked(scans []*scan) {
	var records []*record
	for _, c := range scans {
		for _, found := range c.records {
			// On a disk that was loaded before, an unknown hold is one that was released while the disk was offline.
			if found.record != nil && !c.disk.loaded {
				records = append(records, found.record)
			}
		}
	}
	slices.SortFunc(records, func(a, b *record) int { return cmp.Compare(b.Serial, a.Serial) })
	for _, r := range records {
		h := t.byID[r.Hold.ID]
		if h == nil {
			h = &hold{Hold: r.Hold, store: t.store}
			t.byID[h.ID] = h
			h.bindLocked(func(i int, item content.Item) (*entry, bool) {
				item.Key = keyOfName(r.Entries[i].Name)
				return t.store.entries.ensureLocked(item.Entry), r.Entries[i].Hit
			})
		}
		if h.sameRevision(r.Hold) {
			h.pinLocked(r.Pinned)
			h.record = cmp.Or(h.record, r)
		}
	}
}

// holdDebrisLocked lists the disk's records and views that belong neither to a granted hold nor to a newer jobcache.
func (c *scan) holdDebrisLocked() (debris []string) {
	holds, keptViews := c.disk.store.holds.byID, set[string]{}
	for id, h := range holds {
		keptViews[holdName(id)] = h.pinned != nil
	}
	for i, name := range c.names[holdsDir] {
		view, r := strings.TrimSuffix(name, recordSuffix), c.records[i].record
		if errors.Is(c.records[i].err, errNewerFormat) {
			c.newer, keptViews[view] = append(c.newer, rootName+"/"+holdsDir+"/"+name), true
		} else if r == nil || !keptViews[view] || !holds[r.Hold.ID].sameRevision(r.Hold) {
			debris = append(debris, c.disk.path(holdsDir, name))
		}
	}
	for _, name := range c.names[viewsDir] {
		if !keptViews[name] {
			debris = append(debris, c.disk.path(viewsDir, name))
		}
	}
	return debris
}

// addEntriesLocked charges the disk for each committed copy, and returns those that seem whole.
func (c *scan) addEntriesLocked() (whole []*directory) {
	for _, found := range c.entries {
		dir := found.dir.addLocked()
		switch {
		case found.err == nil:
			dir.chargeLocked(found.size)
			whole = append(whole, dir)
		case errors.Is(found.err, errNewerFormat):
			c.newer = append(c.newer, rootName+"/"+entriesDir+"/"+dir.name)
			dir.store.allocator.measureLocked(dir, dir.chargeLocked)
		default:
			dir.log().Error(found.err, "Entry is damaged")
			dir.measureAndDiscardLocked()
		}
	}
	return whole
}

// restoreLocked publishes the newest copy of each key, and shows the held entries that have none as Failed.
func (t *entryTable) restoreLocked(whole []*directory) {
	slices.SortFunc(whole, func(a, b *directory) int { return b.footprint.ReadyTime.Compare(a.footprint.ReadyTime) })
	for _, dir := range whole {
		e := t.ensureLocked(dir.footprint.Entry)
		if e.ready != nil {
			t.store.deleter.discardLocked(dir)
			continue
		}
		e.restoreUsageLocked(dir)
		t.publishLocked(e, dir)
		if e.staged != nil {
			t.store.deleter.discardLocked(e.staged)
		}
	}
	for _, e := range t.byKey {
		if !e.visible() {
			e.showLossLocked(errors.New("the cached copy is damaged or missing, and will be fetched again at its next use"))
		}
	}
}

// addLeftoversLocked keeps one staging of each missing entry and the packed archives of ready ones. The rest goes.
func (c *scan) addLeftoversLocked() {
	s := c.disk.store
	for i, name := range c.names[stagingDir] {
		dir := newDirectory(c.disk, stagingDir, name).addLocked()
		var e *entry
		if key := keyOfName(name); key != "" {
			e = s.entries.byKey[key]
			if e == nil {
				e = s.entries.ensureLocked(content.Entry{Key: key})
			}
		}
		if e == nil || e.ready != nil || e.staged != nil {
			dir.measureAndDiscardLocked()
			continue
		}
		dir.entry, e.staged, e.expiry = e, dir, s.config.now().Add(c.retentions[i])
		e.requeueLocked()
		s.allocator.measureLocked(dir, dir.chargeLocked)
	}
	for _, name := range c.names[packedDir] {
		dir := newDirectory(c.disk, packedDir, name).addLocked()
		s.allocator.measureLocked(dir, func(size room.Space) {
			dir.chargeLocked(size)
			s.entries.attachPackedLocked(dir, keyOfName(name))
		})
	}
	for _, name := range c.names[trashDir] {
		newDirectory(c.disk, trashDir, name).addLocked().measureAndDiscardLocked()
	}
}

func (dir *directory) measureAndDiscardLocked() {
	dir.store.allocator.measureLocked(dir, func(size room.Space) {
		dir.chargeLocked(size)
		dir.store.deleter.discardLocked(dir)
	})
}
