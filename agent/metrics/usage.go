package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
)

// Usage collects the state of the whole cache at each scrape.
type Usage struct {
	Status func() v1alpha1.NodeCacheStatus
	// LongestWait returns how many seconds the volume that has waited longest has done so.
	LongestWait func() float64
	// ByNamespace adds the metrics that name namespaces. Any pod can read the endpoint.
	ByNamespace bool
}

// The label is not called namespace, since Prometheus gives that to the agent's own.
var (
	roomBytes = prometheus.NewDesc("jobcache_space_room_bytes",
		"What a new pod's items could take, if all were evicted that no pod needs.", nil, nil)
	refused = prometheus.NewDesc("jobcache_refused_volumes",
		"Volumes that wait for room, by reason: NoSpace or QuotaExceeded.", []string{"reason"}, nil)
	longestWait = prometheus.NewDesc("jobcache_longest_wait_seconds",
		"How long the volume that has waited longest for its mount has done so.", nil, nil)
	tenantHeld = prometheus.NewDesc("jobcache_tenant_held_bytes",
		"What a namespace's pods, prefetches and pages hold.", []string{"tenant"}, nil)
	tenantStored = prometheus.NewDesc("jobcache_tenant_stored_bytes",
		"A namespace's part of the used space, unused entries included.", []string{"tenant"}, nil)
	tenantQuota = prometheus.NewDesc("jobcache_tenant_quota_bytes",
		"The quota of a namespace that has one.", []string{"tenant"}, nil)
)

// Describe implements prometheus.Collector.
func (Usage) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{roomBytes, refused, longestWait, tenantHeld, tenantStored, tenantQuota} {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (u Usage) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	status := u.Status()
	var withoutRoom, overQuota int64
	for _, usage := range status.Namespaces {
		withoutRoom, overQuota = withoutRoom+int64(usage.VolumesWithoutRoom), overQuota+int64(usage.VolumesOverQuota)
		if !u.ByNamespace {
			continue
		}
		gauge(tenantHeld, usage.HeldBytes(), usage.Name)
		gauge(tenantStored, usage.StoredBytes, usage.Name)
		if usage.QuotaBytes != nil {
			gauge(tenantQuota, *usage.QuotaBytes, usage.Name)
		}
	}
	gauge(roomBytes, status.RoomBytes)
	gauge(refused, withoutRoom, string(fault.NoSpace))
	gauge(refused, overQuota, string(fault.QuotaExceeded))
	gauge(longestWait, int64(u.LongestWait()))
}
