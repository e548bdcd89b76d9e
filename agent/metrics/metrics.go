// Package metrics is what the agent shows Prometheus. The byte counts follow Alluxio's definitions.
package metrics

import (
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/fault"
)

// Metrics counts what the agent does.
type Metrics struct {
	// These count bytes as they come from an origin: for a fill, and for the pages of an on-demand item.
	Received, ReceivedOnDemand func(bytes int64)
	// These count bytes as they come from other nodes, as they go to them, and as a scrub reads them.
	ReceivedFromPeer, ReceivedPagesFromPeer, SentToPeer, Scrubbed func(bytes int64)
	// Damaged counts an entry that a scrub has found damaged.
	Damaged func()

	stages          map[stage.Stage]prometheus.Counter
	eager, onDemand hitCounts
	publish, fetch  *prometheus.HistogramVec
}

// hitCounts are the bytes that pods asked for, under one fetch policy.
type hitCounts struct{ hit, missed atomic.Int64 }

func (c *hitCounts) register(auto promauto.Factory, policy string) {
	opts := func(name, help string) prometheus.Opts {
		return prometheus.Opts{Name: name, Help: help, ConstLabels: prometheus.Labels{"fetch": policy}}
	}
	hit := opts("jobcache_read_cache_bytes_total", "Bytes that pods asked for and the node's disk had.")
	missed := opts("jobcache_requested_external_bytes_total", "Bytes that pods asked for and the node's disk lacked.")
	ratio := opts("jobcache_hit_ratio", "The share of the bytes asked for that the node's disk had, since the agent started.")
	auto.NewCounterFunc(prometheus.CounterOpts(hit), func() float64 { return float64(c.hit.Load()) })
	auto.NewCounterFunc(prometheus.CounterOpts(missed), func() float64 { return float64(c.missed.Load()) })
	auto.NewGaugeFunc(prometheus.GaugeOpts(ratio), func() float64 {
		hit := c.hit.Load()
		return float64(hit) / float64(max(1, hit+c.missed.Load()))
	})
}

// New registers the metrics. stats is called for each scrape.
func New(registry prometheus.Registerer, stats func() store.Stats) *Metrics {
	auto := promauto.With(registry)
	counter := func(name, help string, labels prometheus.Labels) func(int64) {
		sum := auto.NewCounter(prometheus.CounterOpts{Name: name, Help: help, ConstLabels: labels})
		return func(bytes int64) { sum.Add(float64(bytes)) }
	}
	fetched := func(policy, from string) func(int64) {
		labels := prometheus.Labels{"fetch": policy, "from": from}
		return counter("jobcache_read_external_bytes_total", "Bytes really fetched.", labels)
	}
	m := &Metrics{
		Received:              fetched("eager", "origin"),
		ReceivedOnDemand:      fetched("ondemand", "origin"),
		ReceivedFromPeer:      fetched("eager", "peer"),
		ReceivedPagesFromPeer: fetched("ondemand", "peer"),
		SentToPeer:            counter("jobcache_sent_peer_bytes_total", "Bytes uploaded to other nodes.", nil),
		Scrubbed:              counter("jobcache_scrubbed_bytes_total", "Bytes read to check the cache for damage.", nil),
		Damaged: auto.NewCounter(prometheus.CounterOpts{
			Name: "jobcache_damaged_entries_total", Help: "Times that a check found an entry damaged.",
		}).Inc,
	}
	stages := auto.NewCounterVec(prometheus.CounterOpts{
		Name: "jobcache_fill_stage_seconds_total",
		Help: "Time that fills spent in each stage. Stages overlap, and the one that grows fastest limits the fills.",
	}, []string{"stage"})
	m.stages = map[stage.Stage]prometheus.Counter{}
	for _, name := range stage.Reported {
		m.stages[name] = stages.WithLabelValues(string(name))
	}
	m.eager.register(auto, "eager")
	m.onDemand.register(auto, "ondemand")
	m.publish = auto.NewHistogramVec(prometheus.HistogramOpts{
		Name: "jobcache_publish_duration_seconds", Help: "Time from kubelet's first request for a volume to its mount.",
		Buckets: prometheus.ExponentialBuckets(0.002, 2.5, 16),
	}, []string{"cache"})
	m.fetch = auto.NewHistogramVec(prometheus.HistogramOpts{
		Name:    "jobcache_fetch_duration_seconds",
		Help:    "Time to download and unpack an entry, by result: Success, or the failure's reason.",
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

// ReadOnDemand counts a read that has reached the agent.
func (m *Metrics) ReadOnDemand(bytes int64, hit bool) {
	if hit {
		m.onDemand.hit.Add(bytes)
	} else {
		m.onDemand.missed.Add(bytes)
	}
}

// Spent counts time that a fill has spent in a stage.
func (m *Metrics) Spent(in stage.Stage, took time.Duration) { m.stages[in].Add(took.Seconds()) }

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
	available = prometheus.NewDesc("jobcache_space_available_bytes",
		"The disk's capacity, less what is used and reserved.", []string{"disk"}, nil)
	healthy = prometheus.NewDesc("jobcache_disk_healthy",
		"1 if the disk takes new entries, and 0 if it is full, read-only, failing or missing.", []string{"disk"}, nil)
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
