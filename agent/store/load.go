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
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	// resumeWindow is the least that a half-done staging waits, after a start, for kubelet's retry.
	resumeWindow = 10 * time.Minute
	// scanReaders keeps a cold disk's queue full.
	scanReaders = 32
)

// scan is what was found on one disk.
type scan struct {
	disk    *disk
	lock    *os.File
	device  uint64
	names   map[string][]string
	entries []scanned
	records []*record
	// resumeWindows is how long each staging is kept, by name.
	resumeWindows map[string]time.Duration
	// newer lists what a newer jobcache wrote, relative to the disk's path.
	newer []string
}

// scanned is a directory under entries.
type scanned struct {
	name      string
	footprint footprint
	size      space
	usage     usage
	pages     []pageName
	err       error
}

// scanDisk locks a disk and reads its footprints and hold records. It walks no entry.
func (s *Store) scanDisk(d *disk) (*scan, error) {
	lock, err := d.claim()
	if err != nil {
		return nil, err
	}
	found := &scan{disk: d, lock: lock, names: map[string][]string{}}
	if err := found.read(); err != nil {
		_ = lock.Close()
		return nil, err
	}
	return found, nil
}

func (c *scan) read() (err error) {
	d := c.disk
	var stat unix.Stat_t
	if err := unix.Fstat(int(c.lock.Fd()), &stat); err != nil {
		return err
	}
	c.device = stat.Dev
	for _, area := range topDirs {
		if c.names[area], err = namesIn(d.path(area)); err != nil {
			return err
		}
	}
	if err := c.renameNamesakes(); err != nil {
		return err
	}
	c.resumeWindows = map[string]time.Duration{}
	for _, name := range c.names[stagingDir] {
		c.resumeWindows[name] = resumeWindowOf(d.path(stagingDir, name, retentionFile))
	}
	neighbours, _ := namesIn(d.Path)
	for _, name := range neighbours {
		number, ours := strings.CutPrefix(name, rootPrefix)
		if version, _ := strconv.Atoi(number); ours && version > formatVersion {
			c.newer = append(c.newer, name)
		}
	}

	c.entries = make([]scanned, len(c.names[entriesDir]))
	var readers errgroup.Group
	readers.SetLimit(scanReaders)
	for i, name := range c.names[entriesDir] {
		readers.Go(func() error {
			e := &c.entries[i]
			e.name = name
			e.err = e.read(d)
			return nil
		})
	}
	var mu sync.Mutex
	for _, name := range c.names[holdsDir] {
		readers.Go(func() error {
			// A record that cannot be read may protect a running pod's entries, so the disk must wait.
			data, err := os.ReadFile(d.path(holdsDir, name))
			if err != nil && !errors.Is(err, unix.EISDIR) {
				return err
			}
			r, err := decodeRecord(data)
			mu.Lock()
			defer mu.Unlock()
			if errors.Is(err, errNewerFormat) {
				c.newer = append(c.newer, inRoot(holdsDir, name))
			} else if err == nil && name == holdName(r.Hold.ID)+recordSuffix {
				c.records = append(c.records, r)
			}
			return nil
		})
	}
	return readers.Wait()
}

// renameNamesakes sees to it that a name stands for one directory, which a repair of the filesystem need not respect.
func (c *scan) renameNamesakes() error {
	taken := map[string]bool{}
	for _, area := range []string{entriesDir, stagingDir, packedDir, trashDir} {
		for i, name := range c.names[area] {
			if taken[name] {
				c.names[area][i] = newNonce()
				if err := os.Rename(c.disk.path(area, name), c.disk.path(area, c.names[area][i])); err != nil {
					return err
				}
			}
			taken[name] = true
		}
	}
	return nil
}

func inRoot(area, name string) string { return rootName + "/" + area + "/" + name }

func namesIn(path string) ([]string, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.Readdirnames(-1)
}

func (e *scanned) read(d *disk) error {
	dir, err := os.Lstat(d.path(entriesDir, e.name))
	if err != nil {
		return err
	}
	// With O_NONBLOCK set already, os.OpenFile saves four system calls.
	file, err := os.OpenFile(d.path(entriesDir, e.name, footprintFile), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	var data bytes.Buffer
	if _, err := data.ReadFrom(file); err != nil {
		return err
	}
	if e.footprint, err = decodeFootprint(data.Bytes()); err != nil {
		return err
	}
	if !namePattern.MatchString(e.name) || keyOfName(e.name) != e.footprint.Entry.Key {
		return fmt.Errorf("the footprint is that of %s", e.footprint.Entry.Key)
	}
	e.size = space{e.footprint.TreeBytes + blockBytes(info), e.footprint.TreeInodes + 1}
	e.usage = usage{dir.ModTime(), info.ModTime()}
	if e.footprint.Entry.OnDemand {
		e.pages, err = readPageNames(d.path(entriesDir, e.name, pagesDir))
	}
	return err
}

// adopt puts scanned disks into service. Holds come first, so that nothing of theirs is taken for debris.
func (s *Store) adopt(scans []*scan) {
	s.mu.Lock()
	s.adoptHoldsLocked(scans)
	var debris []string
	for _, c := range scans {
		debris = append(debris, s.holdDebrisLocked(c)...)
	}
	s.unlock()
	// No hold can write here yet, since the disks are not in service.
	for _, path := range debris {
		if err := removeTree(s.ctx, path); err != nil {
			s.config.Log.Error(err, "Debris of a hold stays until the next start", "path", path)
		}
	}

	s.mu.Lock()
	defer s.unlock()
	for _, c := range scans {
		d := c.disk
		d.lock, d.device, d.err, d.loaded, d.entries = c.lock, c.device, nil, true, map[string]*entry{}
		d.filesystemLocked()
	}
	s.adoptEntriesLocked(scans)
	for _, sl := range s.slots {
		if !sl.visible() {
			s.showLossLocked(sl, errors.New("the cached copy is damaged or missing, and will be fetched again at its next use"))
			s.reportLocked(sl)
		}
	}
	for _, c := range scans {
		s.adoptPagesLocked(c)
		s.adoptUnfinishedLocked(c)
		s.adoptPackedLocked(c)
		if len(c.newer) > 0 {
			s.config.Log.Info("Cache disk has data in a newer format, which is left alone", "disk", c.disk.Name, "paths", len(c.newer), "first", slices.Min(c.newer))
		}
	}
}

func (s *Store) adoptHoldsLocked(scans []*scan) {
	var records []*record
	for _, c := range scans {
		// On a disk that was loaded before, an unknown hold is one that was released meanwhile.
		if !c.disk.loaded {
			records = append(records, c.records...)
		}
	}
	slices.SortFunc(records, func(a, b *record) int { return cmp.Compare(b.Serial, a.Serial) })
	for _, r := range records {
		h := s.holds[r.Hold.ID]
		if h == nil {
			h = s.addHoldLocked(r.Hold, func(i int, item content.Item) (*slot, bool) {
				item.Key = keyOfName(r.Entries[i].Name)
				return s.slotLocked(item.Entry), r.Entries[i].Hit
			})
		}
		if h.sameRevision(r.Hold) {
			s.pinLocked(h, r.Pinned)
			if h.record == nil {
				h.record = r
			}
		}
	}
}

// holdDebrisLocked lists a disk's views and records that belong to no granted hold.
func (s *Store) holdDebrisLocked(c *scan) []string {
	granted, current := map[string]bool{}, map[string]bool{}
	for id, h := range s.holds {
		granted[holdName(id)] = h.pinned != nil
	}
	for _, r := range c.records {
		h := s.holds[r.Hold.ID]
		name := holdName(r.Hold.ID)
		current[name+recordSuffix] = granted[name] && h.sameRevision(r.Hold)
	}
	var debris []string
	for _, name := range c.names[viewsDir] {
		if !granted[name] && !slices.Contains(c.newer, inRoot(holdsDir, name+recordSuffix)) {
			debris = append(debris, c.disk.path(viewsDir, name))
		}
	}
	for _, name := range c.names[holdsDir] {
		if !current[name] && !slices.Contains(c.newer, inRoot(holdsDir, name)) {
			debris = append(debris, c.disk.path(holdsDir, name))
		}
	}
	return debris
}

func (s *Store) adoptEntriesLocked(scans []*scan) {
	var whole []*entry
	for _, c := range scans {
		for _, found := range c.entries {
			e := c.disk.add(found.name, entriesDir)
			switch {
			case found.err == nil:
				e.footprint = found.footprint
				e.usage.Store(&found.usage)
				e.charge(found.size)
				whole = append(whole, e)
			case errors.Is(found.err, errNewerFormat):
				c.newer = append(c.newer, inRoot(entriesDir, e.name))
				s.pins[e.name]++ // No hold owns this pin, so it stays.
				s.measureLocked(e, e.charge)
			default:
				s.config.Log.Error(found.err, "Entry is damaged", "entry", e.name, "disk", c.disk.Name)
				s.discardUnmeasuredLocked(e)
			}
		}
	}
	// Of two copies of a key, the newer serves.
	slices.SortFunc(whole, func(a, b *entry) int { return b.footprint.ReadyTime.Compare(a.footprint.ReadyTime) })
	for _, e := range whole {
		sl := s.slotLocked(e.footprint.Entry)
		if sl.ready != nil {
			s.discardLocked(e)
			continue
		}
		s.restoreUsageLocked(sl, e)
		staged := sl.staged
		s.listLocked(sl, e)
		if staged != nil {
			s.discardLocked(staged)
		}
	}
}

// adoptUnfinishedLocked keeps one staging of each missing key, and deletes the others and the trash.
func (s *Store) adoptUnfinishedLocked(c *scan) {
	for _, name := range c.names[stagingDir] {
		e := c.disk.add(name, stagingDir)
		if !namePattern.MatchString(name) {
			s.discardUnmeasuredLocked(e)
			continue
		}
		sl := s.slots[keyOfName(name)]
		if sl == nil {
			sl = s.slotLocked(content.Entry{Key: keyOfName(name)})
		}
		if sl.ready != nil || sl.staged != nil {
			s.discardUnmeasuredLocked(e)
			continue
		}
		e.slot, sl.staged, sl.expiry = sl, e, s.config.Now().Add(c.resumeWindows[name])
		sl.lineUp()
		s.measureLocked(e, e.charge)
	}
	for _, name := range c.names[trashDir] {
		s.discardUnmeasuredLocked(c.disk.add(name, trashDir))
	}
}

func (s *Store) discardUnmeasuredLocked(e *entry) {
	s.measureLocked(e, func(size space) {
		e.charge(size)
		s.discardLocked(e)
	})
}
