# A Prometheus rule file. It needs the labels that the chart's PodMonitor gives: job="jobcache", component and node.
groups:
  - name: jobcache
    rules:
      - alert: JobCacheControllerDown
        expr: (sum(up{job="jobcache", component="controller"}) or vector(0)) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No jobcache controller is up.
          description: Pods that use a JobCache cannot be created or start. Look at the pods of the Deployment jobcache-controller.
      - alert: JobCacheAgentDown
        expr: max by (node) (up{job="jobcache", component="agent"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The jobcache agent on {{ $labels.node }} is down.
          description: Pods there that use a JobCache can neither start nor finish terminating. Look at the agent's log, and at the node.
      - alert: JobCacheDiskUnavailable
        expr: max by (node, disk) (jobcache_disk_healthy) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cache disk {{ $labels.disk }} on {{ $labels.node }} takes no new entries.
          description: It is full, read-only, failing or missing. The Node's CacheDiskUnavailable event says which.
      # Other results are for a tenant to mend, and show on their JobCache.
      - alert: JobCacheFetchesFailing
        expr: sum by (node, result) (rate(jobcache_fetch_duration_seconds_count{result=~"SourceUnavailable|NoSpace|Internal"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Fetches on {{ $labels.node }} keep failing with {{ $labels.result }}.
          description: Pods there are waiting. Their events, and the agent's log, name the item and the cause.
      - alert: JobCacheChurning
        expr: sum by (node) (increase(jobcache_evicted_bytes_total[1h])) / sum by (node) (jobcache_space_used_bytes + jobcache_space_available_bytes) > 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The cache on {{ $labels.node }} evicts more than its capacity each hour.
          description: If the same items come back, raise cache.disks[].capacity or cache.retention.
      - alert: JobCachePlacementSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(jobcache_placement_gate_seconds_bucket[10m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: jobcache holds some pods for more than 5 s before they are scheduled.
          description: Look at the controller's CPU, and at the API server's latency.
