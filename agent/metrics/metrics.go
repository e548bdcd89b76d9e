// Package metrics is what the agent shows Prometheus. The byte counts follow Alluxio's definitions.
package metrics

import (
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/fault"
)

// Metrics counts what the agent does.
type Metrics struct {
	eager, onDemand    byteCounts
	fromPeers, toPeers atomic.Int64
	scrubbed, damaged  atomic.Int64
	publish, fetch     *prometheus.HistogramVec
}

// byteCounts are those of one fetch policy.
type byteCounts struct{ hit, missed, fromOrigin atomic.Int64 }

const readExternal, readExternalHelp = "jobcache_read_external_bytes_total", "Bytes really fetched."

func counter(auto promauto.Factory, name, help string, labels prometheus.Labels, value *atomic.Int64) {
	auto.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help, ConstLabels: labels}, func() float64 { return float64(value.Load()) })
}

func (c *byteCounts) register(auto promauto.Factory, policy string) {
	labels := prometheus.Labels{"fetch": policy}
	counter(auto, "jobcache_read_cache_bytes_total", "Bytes that pods asked for and the node's disk had.", labels, &c.hit)
	counter(auto, "jobcache_requested_external_bytes_total", "Bytes that pods asked for and the node's disk lacked.", labels, &c.missed)
	counter(auto, readExternal, readExternalHelp, prometheus.Labels{"fetch": policy, "from": "origin"}, &c.fromOrigin)
	auto.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "jobcache_hit_ratio", Help: "The share of the bytes asked for that the node's disk had, since the agent started.", ConstLabels: labels,
	}, func() float64 {
		hit := c.hit.Load()
		return float64(hit) / float64(max(1, hit+c.missed.Load()))
	})
}

// New registers the metrics. stats is called for each scrape.
func New(registry prometheus.Registerer, stats func() store.Stats) *Metrics {
	m := &Metrics{}
	auto := promauto.With(registry)
	m.eager.register(auto, "eager")
	m.onDemand.register(auto, "ondemand")
	counter(auto, readExternal, readExternalHelp, prometheus.Labels{"fetch": "eager", "from": "peer"}, &m.fromPeers)
	counter(auto, "jobcache_sent_peer_bytes_total", "Bytes uploaded to other nodes.", nil, &m.toPeers)
	counter(auto, "jobcache_scrubbed_bytes_total", "Bytes read to check the cache for damage.", nil, &m.scrubbed)
	counter(auto, "jobcache_damaged_entries_total", "Times that a check found an entry damaged.", nil, &m.damaged)
	m.publish = auto.NewHistogramVec(prometheus.HistogramOpts{
		Name: "jobcache_publish_duration_seconds", Help: "Time from kubelet's first request for a volume to its mount.",
		Buckets: prometheus.ExponentialBuckets(0.002, 2.5, 16),
	}, []string{"cache"})
	m.fetch = auto.NewHistogramVec(prometheus.HistogramOpts{
		Name: "jobcache_fetch_duration_seconds", Help: "Time to download and unpack an entry, by result: Success, or the failure's reason.",
		Buckets: prometheus.ExponentialBuckets(0.01, 2.5, 15),
	}, []string{"result"})
	m.publish.WithLabelValues("hit")
	m.publish.WithLabelValues("miss")
	// Alerts watch these, and rate() misses the first count of a series that did not begin at 0.
	for _, result := range []fault.Reason{"Success", fault.SourceUnavailable, fault.NoSpace, fault.Internal} {
		m.fetch.WithLabelValues(string(result))
	}
	registry.MustRegister(disks(stats))
	return m
}

// Published counts a volume's items, each whole, and the time that its pod waited.
func (m *Metrics) Published(hitBytes, missedBytes int64, allHit bool, waited time.Duration) {
	m.eager.hit.Add(hitBytes)
	m.eager.missed.Add(missedBytes)
	cache := "miss"
	if allHit {
		cache = "hit"
	}
	m.publish.WithLabelValues(cache).Observe(waited.Seconds())
}

// Received counts bytes as they come from an origin.
func (m *Metrics) Received(bytes int64) { m.eager.fromOrigin.Add(bytes) }

// ReadOnDemand counts a read that has reached the agent.
func (m *Metrics) ReadOnDemand(bytes int64, hit bool) {
	if hit {
		m.onDemand.hit.Add(bytes)
	} else {
		m.onDemand.missed.Add(bytes)
	}
}

// ReceivedOnDemand counts pages' bytes as they come from an origin.
func (m *Metrics) ReceivedOnDemand(bytes int64) { m.onDemand.fromOrigin.Add(bytes) }

// ReceivedFromPeer counts bytes as they come from another node.
func (m *Metrics) ReceivedFromPeer(bytes int64) { m.fromPeers.Add(bytes) }

// SentToPeer counts bytes as they go to another node.
func (m *Metrics) SentToPeer(bytes int64) { m.toPeers.Add(bytes) }

// Scrubbed counts bytes as a check of the cache reads them.
func (m *Metrics) Scrubbed(bytes int64) { m.scrubbed.Add(bytes) }

// Damaged counts an entry that a check has found damaged.
func (m *Metrics) Damaged() { m.damaged.Add(1) }

// Fetched counts one try at an entry.
func (m *Metrics) Fetched(took time.Duration, err error) {
	result := "Success"
	if err != nil {
		result = string(fault.ReasonOf(err).Public())
	}
	m.fetch.WithLabelValues(result).Observe(took.Seconds())
}

// disks collects from the store at each scrape.
type disks func() store.Stats

var (
	evicted   = prometheus.NewDesc("jobcache_evicted_bytes_total", "Bytes deleted by expiry, by purge or to make room.", nil, nil)
	used      = prometheus.NewDesc("jobcache_space_used_bytes", "Bytes that entries take.", []string{"disk"}, nil)
	available = prometheus.NewDesc("jobcache_space_available_bytes", "The disk's capacity, less what is used and reserved.", []string{"disk"}, nil)
	healthy   = prometheus.NewDesc("jobcache_disk_healthy", "1 if the disk takes new entries, and 0 if it is full, read-only, failing or missing.", []string{"disk"}, nil)
)

func (disks) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{evicted, used, available, healthy} {
		out <- desc
	}
}

func (d disks) Collect(out chan<- prometheus.Metric) {
	stats := d()
	out <- prometheus.MustNewConstMetric(evicted, prometheus.CounterValue, float64(stats.EvictedBytes))
	for _, disk := range stats.Disks {
		up := 1.0
		if disk.Err != nil {
			up = 0
		}
		out <- prometheus.MustNewConstMetric(used, prometheus.GaugeValue, float64(disk.UsedBytes), disk.Name)
		out <- prometheus.MustNewConstMetric(available, prometheus.GaugeValue, float64(disk.AvailableBytes), disk.Name)
		out <- prometheus.MustNewConstMetric(healthy, prometheus.GaugeValue, up, disk.Name)
	}
}
