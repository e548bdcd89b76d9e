package spill

import (
	"encoding/binary"
	"hash/maphash"
)

// With a million keys, a lookup reads at most about 16 headers, and the buckets take about 2 MiB.
const (
	buckets     = 1 << 16
	bucketBytes = 36
)

// A record is a header, a key and a value. The header has the offset of the bucket's previous record plus one (0 means
// none), the key's hash, and the lengths of the key and the value.
const headerSize = 8 + 8 + 4 + 4

// Map is a hash table whose keys and values are in a Buffer. Calls of Get may run concurrently, but not with Put.
type Map struct {
	records *Buffer
	seed    maphash.Seed
	// newest has the offset of each bucket's last record, plus one.
	newest map[uint64]int64
}

// NewMap returns an empty Map, which the caller closes.
func (d *Dir) NewMap() *Map {
	return &Map{records: d.NewBuffer(), seed: maphash.MakeSeed(), newest: map[uint64]int64{}}
}

// Put sets a key's value.
func (m *Map) Put(key string, value []byte) error {
	hash, offset := maphash.String(m.seed, key), m.records.Size()
	record := make([]byte, 0, headerSize+len(key)+len(value))
	record = binary.LittleEndian.AppendUint64(record, uint64(m.newest[hash%buckets]))
	record = binary.LittleEndian.AppendUint64(record, hash)
	record = binary.LittleEndian.AppendUint32(record, uint32(len(key)))
	record = binary.LittleEndian.AppendUint32(record, uint32(len(value)))
	if _, err := m.records.Write(append(append(record, key...), value...)); err != nil {
		return err
	}
	m.newest[hash%buckets] = offset + 1
	return nil
}

// Get returns a key's value.
func (m *Map) Get(key string) (value []byte, found bool, err error) {
	hash := maphash.String(m.seed, key)
	var header [headerSize]byte
	for next := m.newest[hash%buckets]; next != 0; next = int64(binary.LittleEndian.Uint64(header[:])) {
		if _, err := m.records.ReadAt(header[:], next-1); err != nil {
			return nil, false, err
		}
		if binary.LittleEndian.Uint64(header[8:]) != hash {
			continue
		}
		keyLength := binary.LittleEndian.Uint32(header[16:])
		body := make([]byte, keyLength+binary.LittleEndian.Uint32(header[20:]))
		if _, err := m.records.ReadAt(body, next-1+headerSize); err != nil {
			return nil, false, err
		}
		if string(body[:keyLength]) == key {
			return body[keyLength:], true, nil
		}
	}
	return nil, false, nil
}

// Memory is about how many bytes of memory the Map uses.
func (m *Map) Memory() int { return m.records.Memory() + bucketBytes*len(m.newest) }

// Close removes the file.
func (m *Map) Close() { m.records.Close() }
